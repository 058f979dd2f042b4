"""The example's own tests and checks, run as its README says."""


def test_they_pass_on_sqlite_and_touch_no_broker(manage_example, tmp_path):
    output = manage_example("test")

    assert "Ran 8 tests" in output
    assert "System check identified no issues" in output
    assert list(tmp_path.iterdir()) == []


def test_no_migration_is_missing(manage_example):
    assert "No changes detected" in manage_example(
        "makemigrations", "campaigns", "--check", "--dry-run"
    )


def test_its_signatures_are_up_to_date_and_need_no_server(manage_example, tmp_path):
    assert "is up to date" in manage_example("safeguards", "signatures", "--check")
    assert list(tmp_path.iterdir()) == []
