"""Request bodies are declared as pydantic models. This turns their failures into our errors."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import PydanticCustomError

from gpt3dist.errors import Argument, ArgumentError

Json = dict[str, Any]

_CODES = {
    "missing": "missing_required_parameter",
    "extra_forbidden": "unknown_parameter",
    "unsupported": "unsupported_parameter",
}


class FieldError(ArgumentError):
    def __init__(self, field: str, problem: str, code: str) -> None:
        super().__init__(Argument(field), f": {problem}")
        self.code = code


class Body(BaseModel):
    """No value is converted, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, body: Json) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as failure:
            errors = failure.errors(include_url=False, include_input=False)
        # Each branch of a union has an error. The one that got furthest is what the client meant.
        rivals = [error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]]
        error = max(rivals, key=lambda error: len(error["loc"]))
        kind, field = error["type"], _path(body, error["loc"], error["type"] == "missing")
        code = _CODES.get(kind, "invalid_type" if kind.endswith("_type") else "invalid_value")
        raise FieldError(field, error["msg"].removeprefix("Value error, "), code)


class OpenBody(Body):
    """Unknown fields are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow")


def unsupported(*neutral: Any) -> AfterValidator:
    """For a field that is accepted only with the values that ask for nothing."""

    def check(value: Any) -> Any:
        if value is not None and value not in neutral:
            raise PydanticCustomError("unsupported", "this is not supported; leave it out")
        return value

    return AfterValidator(check)


Unsupported = Annotated[Any, unsupported()]


def without_nulls(body: Json) -> Json:
    """To OpenAI, null means left out."""
    return {name: value for name, value in body.items() if value is not None}


def _path(value: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """Such as messages[0].content, without pydantic's labels for the branches of unions."""
    path = ""
    for place, part in enumerate(location, 1):
        if isinstance(part, int) and isinstance(value, list):
            path, value = f"{path}[{part}]", value[part]
        elif isinstance(value, dict) and (part in value or (missing and place == len(location))):
            path, value = f"{path}.{part}", value.get(part)
    return path.removeprefix(".") or "the body"
