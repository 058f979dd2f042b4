import pytest


@pytest.mark.deployment(aliases=["other"])
@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_the_commit_cases_pass_and_the_broker_gets_nothing(site, database):
    done = site.manage("test", "--no-input", "tests.unit.testing.test_commits")

    assert "Ran 18 tests" in done.stderr
    assert site.broker.redis.client().keys() == []
