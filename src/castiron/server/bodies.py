"""What a client may ask for. A field that could change the answer is honoured or refused, never ignored."""

import codecs
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from castiron.generate.prompts import Prompt
from castiron.generate.scores import MOST_ALTERNATIVES
from castiron.server.errors import ApiError

# Features that we lack, each with the values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    **dict.fromkeys(("tools", "functions", "tool_calls"), [[]]),  # noqa: RUF024
    **dict.fromkeys(("tool_choice", "function_call"), ["none", "auto"]),  # noqa: RUF024
    "logit_bias": [{}],
    "modalities": [["text"]],
    "suffix": [""],
}
_FORMS = {
    "prompt": "a string, a list of token ids, or a list of either",
    "stop": "a string, or a list of up to 64, each of up to 1,024 characters",
}
_PASSED_ON = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}

_Count = Annotated[int, Field(ge=0)]
_Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
_Ids = Annotated[list[int], Field(fail_fast=True)]


def _listed(value: object) -> object:
    """A lone string or list of ids, as a list of one."""
    is_one = isinstance(value, str) or (isinstance(value, list) and (not value or isinstance(value[0], int)))
    return [value] if is_one else value


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)
    irrelevant: ClassVar[tuple[str, ...]] = ()  # Fields that cannot change an answer.

    @model_validator(mode="before")
    @classmethod
    def _meaningful(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None and key not in cls.irrelevant}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if key not in known and value not in _NEUTRAL.get(key, ()):
                raise ApiError(400, f"This server does not support {key!r:.60}.", key[:60], "unsupported_parameter")
        return given


class _Schema(_Object):
    irrelevant = "name", "description", "strict"  # Every schema is kept to.

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _Format(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ApiError(400, "response_format needs json_schema with that type, and only then.", "response_format")
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class _StreamOptions(_Object):
    irrelevant = ("include_obfuscation",)

    include_usage: bool = False


class _Message(_Object):
    irrelevant = "annotations", "parsed"  # Of a reply that is sent back as it came.

    role: Literal["system", "developer", "user", "assistant"]
    content: Any = None  # The chat encoder checks it.
    name: str | None = None


class Body(_Object):
    irrelevant = (
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
        *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )

    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: _Count | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=64),
        BeforeValidator(lambda value: [value] * bool(value) if isinstance(value, str) else value),
    ] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    response_format: _Format = _Format(type="text")
    # Beyond OpenAI's.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    speculate: bool | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            message = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            if (field := param.partition(".")[0]) in _FORMS:
                param, message = field, f"Input should be {_FORMS[field]}"
            raise ApiError(400, f"{param or 'The body'}: {message}.", param or None) from None
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None

    @property
    @abstractmethod
    def prompts(self) -> list[Prompt]: ...

    def settings(self, choice: int) -> dict[str, Any]:
        """The keywords of `generate` for one of a prompt's `n` answers."""
        return self.model_dump(include=_PASSED_ON | {"max_tokens", "stop", "ignore_eos", "speculate"}) | {
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
            "json_schema": self.response_format.definition(),
        }


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limits = self.max_tokens, self.max_completion_tokens
        self.max_tokens = min((each for each in limits if each is not None), default=None)
        return self

    @property
    def prompts(self) -> list[Prompt]:
        roles = {"developer": "system"}
        return [[vars(each) | {"role": roles.get(each.role, each.role)} for each in self.messages]]

    def settings(self, choice: int) -> dict[str, Any]:
        return super().settings(choice) | {"top_logprobs": self.top_logprobs}


class TextBody(Body):
    prompt: Annotated[list[str | _Ids], Field(fail_fast=True), BeforeValidator(_listed)]
    max_tokens: _Count | None = 16
    echo: bool = False
    logprobs: _Alternatives | None = None
    best_of: int = 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ApiError(400, "This server does not support a best_of beyond n.", "best_of", "unsupported_parameter")
        return self

    @property
    def prompts(self) -> list[Prompt]:
        return [*self.prompt]

    def settings(self, choice: int) -> dict[str, Any]:
        scoring = self.echo and self.logprobs is not None
        return super().settings(choice) | {"top_logprobs": self.logprobs, "score_prompt": scoring}
