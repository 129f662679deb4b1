"""One request as its caller sees it: pieces of text, then the whole."""

from collections.abc import Sequence
from dataclasses import dataclass

from castiron.errors import CastironError
from castiron.generate.scheduler import Request
from castiron.text import TextStream, Tokenizer


@dataclass(frozen=True)
class Completion:
    text: str  # Without special tokens, the end token or a stop string. Empty if the model has no tokenizer.
    tokens: list[int]  # The new ids, with the one that ended the text.
    finish_reason: str  # "stop" for an end token or a stop string; "length" for `max_tokens` or a full context.
    logprobs: list[float]  # Of each token, before temperature, penalties and cuts.
    prompt_tokens: int


class Reader:
    """Follows a request's tokens, and ends it at a stop string."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, stop: Sequence[str]) -> None:
        self.request, self.prompt_tokens = request, len(request.tokens)
        self._text = TextStream(tokenizer, stop, request.tokens) if tokenizer else None
        self._pieces: list[str] = []
        self.completion: Completion | None = None

    def has_news(self) -> bool:
        return self.request.finish_reason is not None or self.request.unread > 0

    def read(self) -> str:
        """The text that is new and safe to show. Sets `completion` once there will be no more."""
        request, text, seen = self.request, self._text, len(self._pieces)
        reason = request.finish_reason  # Taken first, as another thread may be adding the last token.
        if reason == "error":
            raise CastironError(
                "The model's logits are not finite. Its weights hold NaN or overflow; fetch them again."
            )
        for token in request.tokens[request.read :]:
            request.read += 1
            if text and token not in request.end_ids:
                self._pieces.append(text.push(token))
                if text.stopped:
                    break
        if text and (reason or text.stopped):
            self._pieces.append(text.flush())
            reason = request.finish_reason = "stop" if text.stopped else reason
        if reason:
            tokens = request.tokens[self.prompt_tokens : request.read]
            logprobs = request.logprobs[: len(tokens)]
            self.completion = Completion("".join(self._pieces), tokens, reason, logprobs, self.prompt_tokens)
        return "".join(self._pieces[seen:])

    def cancel(self) -> None:
        self.request.finish_reason = self.request.finish_reason or "cancelled"
