"""One request as its caller sees it: pieces of text, then the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from castiron.generate.request import Request
from castiron.generate.scores import Alternatives, Scores
from castiron.text import TextStream, Tokenizer


@dataclass(frozen=True)
class Completion:
    text: str  # Without special tokens, the end token or a stop string. Empty if the model has no tokenizer.
    tokens: list[int]  # The new ids, with the one that ended the text.
    finish_reason: str  # "stop" for an end token or a stop string; "length" for `max_tokens` or a full context.
    logprobs: list[float]  # Of each token, before temperature, penalties and cuts.
    prompt_tokens: int
    prompt_logprobs: list[float] = field(default_factory=list)  # With `score_prompt`: from its second token on.
    top_logprobs: list[Alternatives] = field(default_factory=list)  # If asked for: beside both kinds of logprobs.


class Reader:
    """Follows a request's tokens, and ends it at a stop string."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None, stop: Sequence[str]) -> None:
        self.request, self.prompt_tokens = request, len(request.tokens)
        self._text = TextStream(tokenizer, stop, request.tokens) if tokenizer else None
        self.scores = request.watcher if isinstance(request.watcher, Scores) else None
        self._pieces: list[str] = []
        self.completion: Completion | None = None

    def has_news(self) -> bool:
        return self.request.finish_reason is not None or self.request.unread > 0

    def read(self) -> str:
        """The text that is new and safe to show. Sets `completion` once there will be no more."""
        request, text, seen = self.request, self._text, len(self._pieces)
        reason = request.finish_reason  # Taken first, as another thread may be adding the last token.
        if request.failure:
            raise request.failure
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
            self.completion = self._complete(reason)
        return "".join(self._pieces[seen:])

    def _complete(self, reason: str) -> Completion:
        request, scores = self.request, self.scores
        tokens = request.tokens[self.prompt_tokens : request.read]
        done = Completion("".join(self._pieces), tokens, reason, request.logprobs[: len(tokens)], self.prompt_tokens)
        if scores:
            done.prompt_logprobs.extend(scores.prompt_logprobs.values())
            done.top_logprobs.extend(each for at, each in list(scores.alternatives.items()) if at < request.read)
        return done

    def cancel(self) -> None:
        self.request.finish_reason = self.request.finish_reason or "cancelled"
