"""Tiny byte-level tokenizers and chat templates, written into a checkpoint folder."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<|bos|>", "<|eos|>", "<|end|>", "<|system|>"]
# Like DeepSeek's role and reasoning markers, these are added tokens that are not flagged as special.
PLAIN = ["<|user|>", "<|assistant|>", "<|tool|>", "<think>", "</think>"]
WORDS = [" the", " and", " of", " to", " in", " is", "er", "on", "re", "at", "en", "\n\n", '":', '{"', "00"]

TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {{- '<|' + message.role + '|>' + message.content + '<|end|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|assistant|>' -}}
  {%- if thinking is defined %}{{ '<think>' if thinking else '</think>' }}{% endif -%}
{%- endif -%}
"""


def write_tokenizer(folder: Path, markers=(), template=TEMPLATE, **config):
    """Write `tokenizer.json` with 286 ids plus one per marker: fewer than the tiny models' vocabulary.

    Both the tokenizer and the template add BOS, and turns end with another id than EOS, which only
    `generation_config.json` names. `config` goes into `tokenizer_config.json`.
    """
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = [*SPECIAL, *sorted(split.alphabet())]
    merges = []
    for word in WORDS:
        spelled = "".join(part for part, _ in split.pre_tokenize_str(word))
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in vocabulary:
                vocabulary.append(spelled[:end])
                merges.append((spelled[: end - 1], spelled[end - 1]))
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in [*PLAIN, *markers]])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END_OF_TURN]}))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def write_tiktoken(folder: Path, markers=(), template=None, words=()):
    """Write a tokenizer in Kimi's layout, and return the ids of its named tokens."""
    ranks = [bytes([byte]) for byte in range(256)] + [b" t", b"he", b" the", "你".encode()[:2], "你".encode()]
    ranks += [word.encode() for word in words]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(ranks))
    )
    special = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"]
    ids = {text: len(ranks) + index for index, text in enumerate([*special, "<think>", "</think>", *markers])}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {str(id): {"content": text, "special": text in special} for text, id in ids.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )
    return ids
