"""A profile's `web` section, which configures `web_search` and `web_extract`."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, SecretStr

from hermes_tasks.config.fields import DAY, AsNumber, AsWord, Count, Seconds, Section, normalize_word
from hermes_tasks.config.security import WebAddress

ProviderName = Literal["searxng", "brave", "tavily"]
PROVIDER_KEYS = ("backend", "search_backend", "base_url", "api_key")
# The variable that each provider needs, with Hermes Agent's names and in its order of preference.
PROVIDER_VARIABLES: dict[ProviderName, str] = {
    "tavily": "TAVILY_API_KEY",
    "searxng": "SEARXNG_URL",
    "brave": "BRAVE_SEARCH_API_KEY",
}


def _normalize_provider(value: object) -> object:
    return "brave" if normalize_word(value) == "brave-free" else normalize_word(value)


class Web(Section):
    backend: Annotated[ProviderName, BeforeValidator(_normalize_provider)] | None = None
    search_backend: Annotated[ProviderName, BeforeValidator(_normalize_provider)] | None = None
    extract_backend: Annotated[Literal["native"], AsWord] = "native"
    base_url: WebAddress | None = Field(None, repr=False)
    api_key: SecretStr | None = None
    extract_char_limit: Count = 15_000
    timeout: Seconds = 30
    max_bytes: Annotated[Count, Field(le=64 * 1024 * 1024)] = 5 * 1024 * 1024
    cache_seconds: Annotated[float, AsNumber, Field(ge=0, le=DAY)] = 300

    @property
    def provider(self) -> ProviderName | None:
        return self.search_backend or self.backend

    def with_provider_from(self, variables: Mapping[str, str]) -> "Web":
        """Return these settings with a missing provider, address or key taken from `variables`."""
        given = {name: value.strip() for name, value in variables.items() if value.strip()}
        provider = self.provider
        # Do not guess the provider if an address or a key is set, since the key could go to the wrong one.
        if not (provider or self.base_url or self.api_key):
            provider = next((it for it, name in PROVIDER_VARIABLES.items() if name in given), None)
        if provider is None:
            return self
        value = given.get(PROVIDER_VARIABLES[provider])
        url, key = (value, None) if provider == "searxng" else (None, value)
        if provider == "tavily" and not self.api_key:
            url = given.get("TAVILY_BASE_URL")
        return self.model_copy(
            update={
                "search_backend": provider,
                "base_url": self.base_url or (url.rstrip("/") if url else None),
                "api_key": self.api_key or (SecretStr(key) if key else None),
            }
        )
