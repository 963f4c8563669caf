import pytest

from conformative import UserError
from conformative.options import OptionError
from conformative_server.pair import compatibility
from conformative_server.pair.config import PairConfig


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 0.3},
        {"spread": 0.1},
        {"xtc_probability": 0.1},
        {"base_only": True},
        {"base_prompt": "A"},
    ],
)
def test_no_option_gets_round_the_operators_bounds(options):
    with pytest.raises(OptionError, match=f"^{next(iter(options))}:"):
        PairConfig(base="base", min_gamma=0.4).resolve(options)


@pytest.mark.parametrize(
    "settings",
    [{"expose_base": True}, {"defaults": {"gamma": 0.5}}, {"aliases": {"a": {"gamma": 0}}}],
)
def test_with_no_base_what_needs_one_stops_the_start(settings):
    assert PairConfig.parse({"base": "None"}).resolve({}).gamma == 1
    with pytest.raises(UserError, match="base"):
        PairConfig.parse({"base": "none"} | settings)


def test_the_diverse_name_is_listed_only_where_spread_is_allowed():
    from conformative_server.api.names import extra_names

    assert "m:diverse" in extra_names(["m"], PairConfig(base="base"))
    assert "m:diverse" not in extra_names(["m"], PairConfig(base="base", min_gamma=0.1))


@pytest.mark.parametrize("version", ["0.35.2", "0.37.0"])
def test_another_vllm_is_refused_with_the_supported_range(monkeypatch, version):
    monkeypatch.setattr(compatibility.metadata, "version", lambda name: version)
    with pytest.raises(UserError, match=rf"{version}.*>=0\.36"):
        compatibility.check_vllm_version()
