"""The classes that an n-gram memory hashes. Tokens share one if they differ only in case, accents or spacing."""

from pathlib import Path

from mlaserve.models.errors import ConfigError


def token_classes(folder: Path, vocabulary: int) -> list[int]:
    """Each id's, numbered by first appearance."""
    from tokenizers import Regex, Tokenizer, normalizers

    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes().decode("utf-8-sig").encode())
    except (OSError, ValueError) as error:
        raise ConfigError(f"this model's n-gram memory needs {path}, which cannot be read: {error}") from error
    steps = normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()
    folding = normalizers.Sequence([*steps, normalizers.Replace(Regex(r"[ \t\r\n]+"), " ")])
    trimming = normalizers.Strip()

    def spelling(token: int, text: str) -> str:
        if "\ufffd" in text:  # part of a character
            return tokenizer.id_to_token(token) or ""
        folded = folding.normalize_str(text)
        return folded if folded == " " else trimming.normalize_str(folded) or text

    ids = range(min(tokenizer.get_vocab_size(), vocabulary))
    numbers: dict[str, int] = {}
    texts = (tokenizer.decode([token], skip_special_tokens=False) for token in ids)
    classes = [numbers.setdefault(spelling(token, text), len(numbers)) for token, text in enumerate(texts)]
    return classes + [0] * (vocabulary - len(classes))  # for ids that no text has
