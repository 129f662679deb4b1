"""Text to token ids and back: plain, as a chat, and as a stream."""

from castiron.text.chat import EncodedChat, Message, RenderedChat
from castiron.text.gguf_writing import write_vocabulary
from castiron.text.sources import TEXT_FILE_NAMES, has_tokenizer, text_files
from castiron.text.stream import TextStream
from castiron.text.tokenizer import Tokenizer

__all__ = [
    "TEXT_FILE_NAMES",
    "EncodedChat",
    "Message",
    "RenderedChat",
    "TextStream",
    "Tokenizer",
    "has_tokenizer",
    "text_files",
    "write_vocabulary",
]
