import pytest

from hermes_tasks import ConfigError
from hermes_tasks.config.worker_config import load_worker_config
from hermes_tasks.tools.web import extra
from hermes_tasks.tools.web.search import WEB_SEARCH

EVERY = "BRAVE_SEARCH_API_KEY=brave-key\nSEARXNG_URL=http://searx.test/\nTAVILY_API_KEY=tavily-key\n"


@pytest.fixture
def load(tmp_path):
    def load(dotenv="", hermes="", policy=None, **own):
        (tmp_path / ".env").write_text(dotenv)
        (tmp_path / "config.yaml").write_text(hermes or "model: any")
        profiles = {"default": {"hermes_config": str(tmp_path), **own}}
        worker_config = load_worker_config({"profiles": profiles}, {"policy": policy})
        return worker_config.served["default"].profile, worker_config.warnings

    return load


def provider_of(profile):
    web = profile.web
    return web.provider, web.base_url, web.api_key and web.api_key.get_secret_value()


@pytest.mark.parametrize(
    ("hermes", "provider"),
    [
        ("", ("tavily", None, "tavily-key")),
        ("web: {backend: Brave-Free}", ("brave", None, "brave-key")),
        ("web: {backend: tavily, search_backend: searxng}", ("searxng", "http://searx.test", None)),
    ],
)
def test_hermes_keys_and_variables_choose_the_provider(load, hermes, provider):
    profile, warnings = load(EVERY, hermes)
    assert (provider_of(profile), WEB_SEARCH.unavailable_reason(profile), warnings) == (provider, None, [])


def test_another_provider_is_reported_in_hermes_file_and_refused_in_ours(load):
    profile, warnings = load(EVERY, "web: {backend: exa, extract_backend: tavily, extract_char_limit: 9000}")
    assert (profile.web.provider, profile.web.extract_char_limit) == ("tavily", 9000)
    assert [it.split()[1] for it in warnings] == ["web.backend", "web.extract_backend"]
    with pytest.raises(ConfigError, match="Did you mean 'searxng'"):
        load(web={"backend": "searx"})


@pytest.mark.parametrize(
    ("dotenv", "web", "advice"),
    [
        ("", {}, "no search provider"),
        (EVERY, {"base_url": "http://whose.test"}, "no search provider"),
        ("TAVILY_API_KEY=key", {"backend": "brave"}, "web.api_key, or BRAVE_SEARCH_API_KEY"),
        ("SEARXNG_URL=searx.test", {}, "must start with http"),
        ("TAVILY_API_KEY=“key”", {}, "Copy it again"),
    ],
)
def test_search_says_why_it_is_unavailable(load, dotenv, web, advice):
    assert advice in WEB_SEARCH.unavailable_reason(load(dotenv, web=web)[0])


def test_a_missing_library_names_the_extra():
    assert extra.missing_reason("httpx", "trafilatura") is None
    assert "extra 'web'" in extra.missing_reason("httpx", "not_installed")


def test_hermes_blocklist_includes_its_files(load, tmp_path):
    hermes = "security: {website_blocklist: {enabled: %s, domains: [A.test], shared_files: [more.txt]}}"
    own = {"website_blocklist": {"domains": ["own.test"]}}
    assert load(hermes=hermes % "false")[0].security.website_blocklist.domains == []
    assert load(hermes=hermes % "false", security=own)[0].security.website_blocklist.enabled
    with pytest.raises(ConfigError, match=r"more\.txt"):
        load(hermes=hermes % "true")
    (tmp_path / "more.txt").write_text("# ours\n\n*.b.test  # ads\r\n")
    assert load(hermes=hermes % "true")[0].security.website_blocklist.domains == ["a.test", "*.b.test"]


def test_a_profile_cannot_undo_the_policys_blocklist_or_divert_its_key(load):
    profile, _ = load(
        "TAVILY_BASE_URL=http://mine.test",
        policy={
            "web": {"backend": "tavily", "api_key": "the-pools"},
            "security": {"website_blocklist": {"domains": ["a.test"]}},
        },
        web={"search_backend": "brave", "base_url": "http://mine.test"},
        security={"website_blocklist": {"enabled": False}},
    )
    assert provider_of(profile) == ("tavily", None, "the-pools")
    assert profile.security.website_blocklist.enabled


def test_passing_the_key_to_commands_is_reported(load):
    [warning] = load(EVERY, terminal={"env_passthrough": "TAVILY_API_KEY, SEARXNG_URL"})[1]
    assert "gives no command TAVILY_API_KEY" in warning
