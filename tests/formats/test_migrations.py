import pytest
from django.core.management import call_command


@pytest.mark.django_db(databases=["default", "other"])
def test_no_migration_is_missing(capsys):
    call_command("makemigrations", "celery_safeguards", "--check", "--dry-run")
    assert "No changes detected" in capsys.readouterr().out
