"""What Responses and Messages share: a reply of content blocks that open, grow and close."""

from dataclasses import dataclass, field

from jaxllm.api.jobs.job import Event, Json, Reply, Submission
from jaxllm.request.output import Delta
from jaxllm.text.parts import Arguments, Call, Text, Thought


@dataclass
class ContentBlock:
    index: int
    kind: type[Text] | type[Thought] | type[Arguments]
    id: str
    name: str  # the tool's name, in a call
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """Splits a reply into content blocks. A subclass writes each stage in its own protocol."""

    names_events = True
    last: Delta  # the final delta, once the reply has ended

    def __init__(self, submission: Submission) -> None:
        super().__init__(submission)
        self.blocks: list[ContentBlock] = []

    def whole(self, events: list[Event]) -> Json:
        for event in events:
            self.add(event)
        return self.result()

    def add(self, event: Event) -> list[Json]:
        payloads: list[Json] = []
        for part in event.parts:
            if isinstance(part, Call):
                payloads += self._open(Arguments, part.name)
                continue
            if not self.blocks or self.blocks[-1].kind is not type(part):
                payloads += self._open(type(part))
            self.blocks[-1].pieces.append(part.text)
            payloads += self.grew(self.blocks[-1], part.text)
        if event.delta.finish_reason:
            self.last = event.delta
            payloads += [] if self.blocks else self._open(Text)
            self.blocks[-1].cut_short = self.last.finish_reason == "length"
            payloads += self.closed(self.blocks[-1])
        return payloads

    def _open(self, kind: type[Text | Thought | Arguments], name: str = "") -> list[Json]:
        payloads = self.closed(self.blocks[-1]) if self.blocks else []
        index = len(self.blocks)
        self.blocks.append(ContentBlock(index, kind, f"{self.submission.key[:24]}{index:x}", name))
        return payloads + self.opened(self.blocks[-1])

    def opened(self, block: ContentBlock) -> list[Json]:
        raise NotImplementedError

    def grew(self, block: ContentBlock, text: str) -> list[Json]:
        raise NotImplementedError

    def closed(self, block: ContentBlock) -> list[Json]:
        raise NotImplementedError

    def result(self) -> Json:
        raise NotImplementedError
