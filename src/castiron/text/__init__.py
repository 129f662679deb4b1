"""Text to token ids and back: plain, as a chat, and as a stream."""

from castiron.text.chat import EncodedChat, Message, RenderedChat
from castiron.text.stream import TextStream
from castiron.text.tokenizer import Tokenizer

__all__ = ["EncodedChat", "Message", "RenderedChat", "TextStream", "Tokenizer"]
