"""What OpenAI's two endpoints for text share: their parameters, and their answers' envelope."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal
from uuid import uuid4

import msgspec
from msgspec import Meta

from batchwell.api.endpoint import Request
from batchwell.api.refusals import Refusal, wrong
from batchwell.data import batches
from batchwell.data.batches import Batch

# The rows of one request. Each is a copy of its prompt and its parameters.
_MOST_ANSWERS, _MOST_CHARACTERS = 2048, 2**26
_SEEDS = 2**32 - 1
_OTHER_KINDS = {
    "generate": 'of the kind "generate". Set kind = "chat", which also runs base models, on '
    "workers newer than release 0.1. Or use /v1/infer",
    None: "your own predictor, or is on a worker of release 0.1. Use /v1/infer, or upgrade it",
}

IGNORED = Meta(description="Ignored.")
UNSUPPORTED = Meta(description="Not supported: refused unless it asks for nothing.")
TokenLimit = Annotated[int, Meta(ge=1, le=1_000_000)] | None
FinishReason = Literal["stop", "length"]
_Stop = Annotated[str, Meta(min_length=1)]


class Output(msgspec.Struct):
    """A chat model's, for one row."""

    answer: str
    finish_reason: FinishReason
    prompt_tokens: int | None
    completion_tokens: int | None


class CompletionUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Envelope(msgspec.Struct, kw_only=True):
    """A whole answer, or a chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: CompletionUsage | msgspec.UnsetType | None = msgspec.UNSET


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Annotated[bool | None, IGNORED] = None


class GenerationRequest(Request, kw_only=True):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    neutral: ClassVar[Mapping[str, Sequence[Any]]] = {
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
    }
    """The fields that are not supported, and the values beside null that ask for nothing."""

    max_tokens: TokenLimit = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: TokenLimit = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: Annotated[str | None, IGNORED] = None
    frequency_penalty: Annotated[float | None, UNSUPPORTED] = None
    presence_penalty: Annotated[float | None, UNSUPPORTED] = None
    logit_bias: Annotated[dict[str, Any] | None, UNSUPPORTED] = None

    @classmethod
    def params(cls, model: str, kind: str | None) -> dict[str, Any]:
        if kind == "chat":
            return {"as_openai": True}
        what = _OTHER_KINDS.get(kind, f'of the kind "{kind}". Use /v1/infer')
        raise wrong("model", f'{cls.path} needs the kind "chat", and {model!r} is {what}.')

    def prompts(self) -> list[dict[str, Any]]:
        """Each is a row, but for its parameters."""
        raise NotImplementedError

    def choice(self, index: int, output: Output) -> Any:
        raise NotImplementedError

    def chunk_choices(
        self, index: int, text: str, reason: FinishReason | None, is_first: bool
    ) -> list[Any]:
        """A choice for each chunk that a piece of an answer makes."""
        raise NotImplementedError

    def rows(self) -> list[Any]:
        refuse_unsupported(self, self.neutral)
        prompts, params, n = self.prompts(), self.own_params(), self.n or 1
        if (answers := len(prompts) * n) > _MOST_ANSWERS:
            problem = f"it asks for {answers:,} answers, and the limit is {_MOST_ANSWERS:,}."
            raise wrong("n" if n > 1 else self.field_names.batch, problem)
        if answers > 1 and n * len(str(prompts)) + answers * len(str(params)) > _MOST_CHARACTERS:
            problem = f"its {answers:,} answers' prompts exceed {_MOST_CHARACTERS:,} characters."
            raise wrong("n" if n > 1 else self.field_names.batch, problem)
        seeded = [params | self._seed(sample) for sample in range(n)]
        return [prompt | {"params": each} for prompt in prompts for each in seeded]

    def own_params(self) -> dict[str, Any]:
        """Only those that were given, so that the model's `options` fill in the rest."""
        given = {
            "max_new_tokens": self.max_tokens,
            "temperature": 0 if self.top_p == 0 else self.temperature,  # Only the likeliest token.
            "top_p": self.top_p or None,
            "top_k": self.top_k,
            "stop": self.stop,
        }
        return {name: value for name, value in given.items() if value is not None}

    def response(self, model: str, kind: str | None, outputs: Batch) -> Envelope:
        found = [output_of(row, model) for row in batches.rows(outputs)]
        whole = self.envelope(self.whole_object, model)
        whole.choices = [self.choice(*each) for each in enumerate(found)]
        whole.usage = self.usage(found)
        return whole

    def envelope(self, object: str, model: str) -> Envelope:
        id = f"{self.id_prefix}-{uuid4().hex}"
        return Envelope(id=id, object=object, created=int(time.time()), model=model, choices=[])

    def usage(self, outputs: list[Output]) -> CompletionUsage:
        """A prompt counts once, however many answers it has."""
        prompt = sum(each.prompt_tokens or 0 for each in outputs[:: self.n or 1])
        completion = sum(each.completion_tokens or 0 for each in outputs)
        return CompletionUsage(prompt, completion, prompt + completion)

    def _seed(self, sample: int) -> dict[str, int | None]:
        """A prompt's answers must not share a seed, not even one from the model's `options`."""
        if self.seed is None:
            return {"seed": None} if sample else {}
        if not sample and 0 <= self.seed < _SEEDS:
            return {"seed": self.seed}
        digest = hashlib.sha256(f"{self.seed} {sample}".encode()).digest()
        return {"seed": int.from_bytes(digest) % _SEEDS}


def output_of(row: Any, model: str) -> Output:
    try:
        return msgspec.convert(row, Output)
    except msgspec.ValidationError:
        problem = f"A worker serves another kind of model than chat under the name {model!r}."
        raise Refusal(500, problem, code="model_error") from None


def refuse_unsupported(owner: Any, neutral: Mapping[str, Sequence[Any]], place: str = "") -> None:
    for name, values in neutral.items():
        if (value := getattr(owner, name)) is not None and value not in values:
            instead = "".join(f" or give {msgspec.json.encode(each).decode()}" for each in values)
            problem = f"it is not supported. Leave it out{instead}."
            raise wrong(place + name, problem, code="unsupported_parameter")
