import pytest


def task(scope, above="", text="campaign_id, tenant='acme'"):
    return f"{above}\n@safe_task(scope={scope})\ndef send({text}): ...\n"


TEMPLATE = "'campaign:{campaign_id}'"
HELPER = """
PREFIX = "campaign"
def key(number):
    text = str(number)
    return PREFIX + ":" + text
"""
CALLS_HELPER = "lambda campaign_id: key(campaign_id)"
FACTORY = "def by(prefix): return lambda campaign_id: f'{prefix}:{campaign_id}'"
KEYED = "def key(prefix, campaign_id): return prefix + str(campaign_id)"
CLASS = """
import enum
class Kind(enum.Enum):
    CAMPAIGN = "campaign"
class Key:
    def __init__(self, prefix): self.prefix = prefix
    def __call__(self, campaign_id): return self.prefix + str(campaign_id)
    @staticmethod
    def of(number): return f"{Kind.CAMPAIGN.value}:{number}"
"""
CALLS_METHOD = "lambda campaign_id: Key.of(campaign_id)"
ONE, TWO = "lambda campaign_id: 'c' + str(campaign_id)", "lambda campaign_id: str(campaign_id)"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (task(TEMPLATE), task("'campaigns:{campaign_id}'")),
        (task(TEMPLATE), task("'campaign:{tenant}'")),
        (task(TEMPLATE), task("'campaign:{campaign_id:05}'")),
        (task(TEMPLATE), task("lambda campaign_id: f'Campaign:{campaign_id}'")),
        (task("lambda tenant: tenant.split()[0]"), task("lambda tenant: tenant.split()[1]")),
        (task(CALLS_HELPER, HELPER), task(CALLS_HELPER, HELPER.replace('":"', '"/"'))),
        (task(CALLS_HELPER, HELPER), task(CALLS_HELPER, HELPER.replace("campaign", "c"))),
        (task("by('a')", FACTORY), task("by('b')", FACTORY)),
        (task("partial(key, 'a')", KEYED), task("partial(key, 'b')", KEYED)),
        (task("Key('a')", CLASS), task("Key('b')", CLASS)),
        (task(CALLS_METHOD, CLASS), task(CALLS_METHOD, CLASS.replace('"campaign"', '"c"'))),
    ],
)
def test_a_changed_scope(releases, old, new):
    releases.write(old)
    assert "is up to date" in releases.check(old)
    assert "Revoking the old scope would miss" in releases.check(new, fails=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (task(TEMPLATE), task("lambda campaign_id: f'campaign:{campaign_id}'")),
        (task(f"[{TEMPLATE}, '{{tenant}}']"), task(f"('{{tenant}}', {TEMPLATE})")),
        (task("'c:{a[id]}'", text="a, /"), task("'c:{b[id]}'", text="b, /")),
        (task(f"[{ONE}, {TWO}]"), task(f"[\n{TWO},  # Why.\n{ONE},\n]")),
        (
            task(CALLS_HELPER, HELPER),
            task(
                "moved",
                HELPER.replace("text", "digits").replace("key(number)", "new(number: int) -> str")
                + "def moved(campaign_id):\n    '''Words.'''\n    return new(campaign_id)",
            ),
        ),
    ],
)
def test_the_same_scope_in_other_words(releases, old, new):
    releases.write(old)
    assert "scope" not in releases.check(new)


def test_a_lost_scope_fails_and_a_new_one_is_noted(releases):
    releases.write(task(TEMPLATE))

    assert "it has lost the scope campaign:{campaign_id}" in releases.check(task(None), fails=True)
    out = releases.check(task(f"[{TEMPLATE}, 'tenant:{{tenant}}']"))
    assert "tenant:{tenant} is a new scope.\n  Revoking it also stops tracked tasks" in out


def test_nothing_that_a_scope_uses_is_run(releases):
    above = """
from django.utils.functional import SimpleLazyObject
site = SimpleLazyObject(lambda: 1 / 0)
def again(number): return again(number) + site.domain + str(site)
"""
    releases.write(task("lambda campaign_id: again(campaign_id)", above))
    assert '"scopes": ["<callable lambda ' in releases.path.read_text()


def test_a_callable_is_recorded_alike_by_every_python(releases):
    scope = """lambda tenant: [f"{Key.of(each)!r:>{9}}" for each in json.loads(tenant) if each]"""
    releases.write(task(scope, "import json" + CLASS))
    assert "<callable lambda d473c982296c>" in releases.path.read_text()
