"""OpenAI's tokenizers."""

from lanescope.counters.base import Counter, MediaRule, unavailable


class TiktokenCounter(Counter):
    """Counts with tiktoken, which downloads its vocabulary on first use. `name` is an encoding or a model."""

    def __init__(self, name: str = "o200k_base", *, media: MediaRule | None = None) -> None:
        try:
            import tiktoken

            is_encoding = name in tiktoken.list_encoding_names()
            self._encoding = tiktoken.get_encoding(name) if is_encoding else tiktoken.encoding_for_model(name)
        except Exception as error:
            remedy = "Install the tiktoken extra and check the name. Offline, fill TIKTOKEN_CACHE_DIR first."
            raise unavailable(f"cannot load the tiktoken encoding for {name!r}", error, remedy) from error
        # tiktoken pins each encoding's file by hash, so its name is a full identity.
        self.release = f"tiktoken-1/{self._encoding.name}"
        self.media = media

    def count_text(self, text: str) -> int:
        return len(self._encoding.encode_ordinary(text))
