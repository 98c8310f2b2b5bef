"""Whose a request is and how urgent, in OpenAI's words, for a protocol with none of its own."""

from pydantic import Field

from paceline.protocols.openai.requests import MAX_USER_CHARACTERS
from paceline.protocols.wire import Part
from paceline.records import CacheScope


class ScopedRequest(Part):
    model: str | None = Field(None, description="Default: the first that does this task.")
    service_tier: str = Field("auto", description="`flex` is background work.")
    user: str | None = Field(None, max_length=MAX_USER_CHARACTERS)
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_USER_CHARACTERS)

    @property
    def background(self) -> bool:
        return self.service_tier == "flex"

    @property
    def scope(self) -> CacheScope:
        return CacheScope(self.user or None, self.cache_salt)
