import dataclasses

import pytest

from plancha import LLM, ModelError
from plancha.backends.kv_layout import KV_POLICIES
from plancha.capabilities import Feature, FromBackend, FromSetting, check
from plancha.cli.options import FIELDS
from plancha.cli.serve import serve
from plancha.config import PARTS, Config
from plancha.server.config import ServerConfig
from tests.support import flag_tables


def test_the_manual_has_the_flags_as_they_are():
    is_fresh = flag_tables.PAGE.read_text() == flag_tables.fresh_page()
    assert is_fresh, "run python -m tests.support.flag_tables"


def test_each_field_belongs_to_one_part_and_is_a_flag():
    names = [each.name for part in PARTS.values() for each in dataclasses.fields(part)]
    assert len(names) == len(set(names))
    assert (
        set(names) < FIELDS.keys() == {each.name for each in serve.params} - {"models", "entries"}
    )


def test_no_flags_give_the_defaults():
    given = serve.make_context("serve", ["model"]).params
    own = {each.name for part in PARTS.values() for each in dataclasses.fields(part)}
    assert Config.of(**{name: given[name] for name in own}) == Config()


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="no option 'thread'"):
        LLM("model", thread=1)


def test_secrets_are_not_printed():
    assert "hidden" not in repr(Config.of(kv_peer_key="hidden"))
    assert "hidden" not in repr(ServerConfig(source="model", api_key=["hidden"]))


@pytest.mark.parametrize("policy", KV_POLICIES)
def test_every_policy_declares_itself(policy):
    assert f"kv_policy {policy}" in [each.name for each in Config.of(kv_policy=policy).features()]


def test_a_need_is_met_by_any_feature_or_blamed_on_the_one_that_decides_it():
    backend = Feature("an abacus", provides=[FromBackend.TAPS], decides=FromBackend)
    wish = Feature("a wish", needs=[FromBackend.TAPS, FromSetting.PREFIX_CACHING])
    check([backend, wish, Feature("caching", provides=[FromSetting.PREFIX_CACHING])])
    with pytest.raises(ModelError, match=r"^a wish needs prefix caching$"):
        check([backend, wish])
    with pytest.raises(
        ModelError, match="a wish cannot be used with an abacus, as it needs a view"
    ):
        check([backend._replace(provides=[]), wish])
