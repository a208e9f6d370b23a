"""From what a caller asks to what the engine is told. Everything that the engine trusts is checked here."""

import hashlib
import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mlaserve.models.config import ModelConfig
from mlaserve.models.errors import ConfigError
from mlaserve.models.files import read_json
from mlaserve.server.config import EngineConfig
from mlaserve.server.ipc.messages import MAX_LOGPROBS, Constraint, Ready, Reasoning, Sampling
from mlaserve.server.text.chat import Chat
from mlaserve.server.text.choice import Choice, Decoding, Prompt, Validator
from mlaserve.server.text.config import TextConfig
from mlaserve.server.text.constraints import json_answer, reply_rules
from mlaserve.server.text.errors import ContextOverflow, RequestError
from mlaserve.server.text.escape import Escaper
from mlaserve.server.text.generation_config import MODEL_DEFAULTS, end_ids, sampling_defaults
from mlaserve.server.text.grammars import Checker, GrammarSpec, GrammarTrial
from mlaserve.server.text.markers import Markers
from mlaserve.server.text.params import Conversation, Options, Scheduling, Tool
from mlaserve.server.text.parser import ReplyParser
from mlaserve.server.text.prompt_formats import load_prompt_format
from mlaserve.server.text.prompt_formats.base import JsonAnswer, PromptSources
from mlaserve.server.text.prompts import collect
from mlaserve.server.text.template import load_template
from mlaserve.server.text.tokenizer import Tokenizer, load_tokenizer
from mlaserve.server.text.tools import JSON_LIST, ToolUse


class Translator:
    """Holds no state of any request, so several threads may use it at once."""

    def __init__(self, config: TextConfig, folder: Path, model: ModelConfig) -> None:
        self._config = config
        self.folder = Path(config.tokenizer or folder)  # of the tokenizer
        self.vocab_size = model.vocab_size
        self.max_model_len = model.max_positions
        self.ready: Ready | None = None
        self._max_logprobs = MAX_LOGPROBS
        self._has_priorities = False
        self.tokenizer = tokenizer = Tokenizer() if config.skip_tokenizer_init else load_tokenizer(self.folder)
        self._checker = Checker({text: id for text, id in tokenizer.controls.items() if id < self.vocab_size})
        self.template = load_template(self.folder, tokenizer, config.chat_template) if tokenizer.pieces else None
        self._chat = self._load_chat(folder, model.prompt_format) if tokenizer.pieces else None
        self.parses_reasoning = bool(self._chat and self._chat.parses_reasoning)
        if (config.tool_call_parser or config.reasoning_parser) and not self._chat:
            raise ConfigError("--tool-call-parser and --reasoning-parser need a chat template: pass --chat-template")
        if config.enable_auto_tool_choice and not (self._chat and self._chat.tool_format):
            raise ConfigError("--enable-auto-tool-choice: the model's tool calls are unknown; pass --tool-call-parser")

        pieces = self._all_pieces = (tokenizer.pieces + [b""] * self.vocab_size)[: self.vocab_size]
        self._longest_piece = max(map(len, pieces))
        self._text_pieces = [b"" if id in tokenizer.special else piece for id, piece in enumerate(pieces)]

        path = folder / "generation_config.json"
        published = read_json(path) if path.exists() else {}
        self._defaults, self._most_tokens = sampling_defaults(config, published)
        named = [end_ids(published), end_ids(config.override_generation_config), model.eos_token_ids]
        self.end_ids = {id for id in tokenizer.end_ids.union(*named) if 0 <= id < self.vocab_size}

        # The parser needs its markers, and a call's arguments may hold any other token.
        think_ids = {id for text, id in tokenizer.added.items() if "think" in text}
        self._reasoning_pieces = [
            pieces[id] if id in think_ids else piece for id, piece in enumerate(self._text_pieces)
        ]
        self._call_pieces = [self._text_pieces[id] if id in self.end_ids else piece for id, piece in enumerate(pieces)]

    @property
    def can_chat(self) -> bool:
        return self._chat is not None

    def _load_chat(self, model_folder: Path, family_format: str) -> Chat | None:
        sources = PromptSources(
            config=self._config,
            folders=(self.folder, model_folder),
            tokenizer=self.tokenizer,
            template=self.template,
            escape=Escaper(self.tokenizer),
        )
        prompt_format = load_prompt_format(family_format, sources)
        return Chat(prompt_format, sources) if prompt_format else None

    def follow(self, engine: EngineConfig) -> None:
        """Take on the engine's limits on what a request may ask for."""
        self._max_logprobs = self.vocab_size if engine.max_logprobs == -1 else engine.max_logprobs
        self._has_priorities = engine.scheduling_policy == "priority"

    def fit(self, ready: Ready) -> None:
        self.ready = ready
        self.max_model_len = min(ready.max_model_len, ready.kv_tokens)

    def check_ids(self, ids: Any, param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            bad = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"{param} holds the token id {bad}, outside the vocabulary of {self.vocab_size}", param)

    def alternatives(self, asked: int | None, param: str) -> int | None:
        """How many a token gets in its logprobs."""
        if asked is None:
            return None
        count = self.vocab_size if asked == -1 else min(asked, self.vocab_size)
        if count > self._max_logprobs:
            raise RequestError(
                f"{param} asks for {count} alternatives, but --max-logprobs is {self._max_logprobs}", param
            )
        return count

    def schedule(self, choices: list[Choice], scheduling: Scheduling) -> None:
        if scheduling.priority and not self._has_priorities:
            raise RequestError("priority needs a server started with --scheduling-policy priority", "priority")
        for choice in choices:
            choice.priority = scheduling.priority or 0
            choice.cache_salt = scheduling.cache_salt

    def text_windows(self, text: str, add_special_tokens: bool | None) -> tuple[Iterator[list[int]], int]:
        """Its ids, a bounded number at a time, and how many of the first stand for nothing in it."""
        windows = self.tokenizer.windows(text)
        return (windows, 0) if add_special_tokens is False else self.tokenizer.wrap(windows)

    def chat_windows(
        self,
        conversation: Conversation,
        refuse_overlong: bool = False,
        *,
        cache_salt: str | None = None,
        answer: JsonAnswer | None = None,
    ) -> Iterator[list[int]]:
        """It reuses the ids of earlier turns with the same `cache_salt`."""
        if not self._chat:
            lack = "chat template; start it with --chat-template" if self.tokenizer.pieces else "tokenizer"
            raise RequestError(f"this server has no {lack}, or use /v1/completions", "messages")
        text = self._chat.render(conversation, answer)
        if refuse_overlong:
            self._refuse_overlong(self._chat.length(text))
        windows = self._chat.windows(text, cache_salt)
        return self.tokenizer.wrap(windows)[0] if conversation.add_special_tokens else windows

    def encode(self, prompt: str | list[int], add_special_tokens: bool | None) -> Prompt:
        """Whole, however long."""
        if not isinstance(prompt, str):
            return Prompt(prompt)
        windows, added = self.text_windows(prompt, add_special_tokens)
        return Prompt(list(chain.from_iterable(windows)), prompt, added)

    def encode_chat(self, conversation: Conversation) -> list[int]:
        return list(chain.from_iterable(self.chat_windows(conversation)))

    def complete(
        self,
        prompts: list[str | list[int]],
        options: Options,
        *,
        logprobs: int | None,
        default_max_tokens: int | None = None,
        add_special_tokens: bool | None = None,
        checks: list[GrammarTrial] | None = None,
        cache_salt: str | None = None,
    ) -> list[Choice]:
        """`n` choices for each prompt, in order. Given `checks`, it leaves the wait for a grammar's to the caller."""
        rules = reply_rules(options)
        sampling = self._sampling(options, logprobs, rules.grammar is not None, None)
        decoding = self._decoding(options, self._text_pieces, rules.validator)
        keep = self._tokens_to_keep(options, default_max_tokens)
        choices = []
        for given in prompts:
            prompt = self._prompt(given, add_special_tokens, keep)
            choices += self._choices(prompt, options, default_max_tokens, sampling, decoding, lambda: None)
        return self._constrain(choices, rules.grammar, checks, cache_salt)

    def chat(
        self,
        conversation: Conversation,
        options: Options,
        *,
        logprobs: int | None,
        default_max_tokens: int | None = None,
        raw: bool = False,
        checks: list[GrammarTrial] | None = None,
        cache_salt: str | None = None,
    ) -> list[Choice]:
        """`n` choices. With `raw`, the caller takes their text as the model writes it."""
        keep = self._tokens_to_keep(options, default_max_tokens)
        windows = self.chat_windows(conversation, keep is None, cache_salt=cache_salt, answer=json_answer(options))
        ids, _ = self._collect(windows, keep)
        prompt = Prompt(ids)
        assert self._chat
        tools = self._tool_use(conversation, raw)
        reasoning = self._chat.reasoning(prompt.ids, conversation.thinking_token_budget, tools is not None)
        read = tools or self._unwanted_calls(conversation, options)
        rules = reply_rules(options, read, after_reasoning=reasoning is not None)
        pieces = self._call_pieces if read else self._reasoning_pieces if reasoning else self._text_pieces
        choices = self._choices(
            prompt,
            options,
            default_max_tokens,
            self._sampling(options, logprobs, rules.grammar is not None, reasoning),
            self._decoding(options, pieces, rules.validator),
            lambda: ReplyParser(reasoning, read) if reasoning or read else None,
        )
        return self._constrain(choices, rules.grammar, checks, cache_salt)

    def _tool_use(self, conversation: Conversation, raw: bool) -> ToolUse | None:
        """None if the reply may call no tool."""
        assert self._chat
        functions = [tool.function for tool in conversation.tools or []]
        wanted = conversation.tool_choice or "auto"
        forced = wanted not in ("auto", "none")
        if isinstance(wanted, Tool):
            functions = [function for function in functions if function.name == wanted.function.name]
        if forced and not functions:
            raise RequestError("tool_choice asks for a tool that is not among the tools", "tool_choice")
        if not functions or wanted == "none":
            return None
        if not (self._chat.tool_format or forced or raw):
            raise RequestError(
                "this model has no known way to call tools: force a call with tool_choice, "
                "or start the server with --tool-call-parser",
                "tool_choice",
            )
        return ToolUse(
            format=self._chat.tool_format or JSON_LIST,
            schemas={function.name: function.parameters or {} for function in functions},
            strict=frozenset(function.name for function in functions if function.strict),
            forced=forced,
            several=conversation.parallel_tool_calls is not False and not isinstance(wanted, Tool),
            past_ids=frozenset(call.id or "" for message in conversation.messages for call in message.tool_calls or []),
        )

    def _unwanted_calls(self, conversation: Conversation, options: Options) -> ToolUse | None:
        """A model that sees tools may call them despite `tool_choice: none`. That markup is no part of its answer.

        Nor is a frame, which is read with the calls.
        """
        format = self._chat.tool_format if self._chat else None
        if format and (format.frame or (conversation.tools and not options.structured_outputs)):
            return ToolUse(format=format, schemas={})
        return None

    def _constrain(
        self,
        choices: list[Choice],
        spec: GrammarSpec | None,
        checks: list[GrammarTrial] | None,
        cache_salt: str | None,
    ) -> list[Choice]:
        """They have their grammar once its trial has been waited for."""
        if spec:
            trial = GrammarTrial(self._checker.start(spec, cache_salt), choices)
            if checks is None:
                trial.wait()
            else:
                checks.append(trial)
        return choices

    def _prompt(self, given: str | list[int], add_special_tokens: bool | None, keep: int | None) -> Prompt:
        if not isinstance(given, str):
            ids = given if keep is None else given[-keep:]
            self.check_ids(ids, "prompt")
            return Prompt(ids)
        if keep is None:
            self._refuse_overlong(len(given))
        windows, added = self.text_windows(given, add_special_tokens)
        ids, truncated = self._collect(windows, keep)
        return Prompt(ids) if truncated else Prompt(ids, given, added)

    def _collect(self, windows: Iterator[list[int]], keep: int | None) -> tuple[list[int], bool]:
        ids, truncated = collect(windows, keep, self.max_model_len)
        if len(self.tokenizer.pieces) > self.vocab_size:  # otherwise it makes no id that the model lacks
            self.check_ids(ids, "prompt")
        return ids, truncated

    def _refuse_overlong(self, characters: int) -> None:
        """Spares tokenizing a text that cannot fit whatever its tokens are."""
        if self.tokenizer.pieces and characters > self.max_model_len * self._longest_piece:
            raise ContextOverflow(
                f"This model's maximum context length is {self.max_model_len} tokens, "
                f"too few for a prompt of {characters} characters",
                "prompt",
                math.ceil(characters / self._longest_piece),
                self.max_model_len,
            )

    def _tokens_to_keep(self, options: Options, default_max_tokens: int | None) -> int | None:
        """Of the prompt's end: as many as asked, or with -1 as many as leave room for the reply."""
        keep = options.truncate_prompt_tokens
        if keep == -1:
            keep = self.max_model_len - (options.max_tokens or default_max_tokens or 1)
        if keep is not None and keep < 1:
            raise RequestError("truncate_prompt_tokens would leave no prompt", "truncate_prompt_tokens")
        return keep

    def _sampling(
        self, options: Options, logprobs: int | None, has_grammar: bool, reasoning: Reasoning | None
    ) -> Sampling:
        """All but the grammar, which comes later, and the length and the seed, which differ between choices."""
        self.check_ids(options.logit_bias, "logit_bias")
        self.check_ids(options.stop_token_ids, "stop_token_ids")
        stop_ids = set(options.stop_token_ids or ()) | (set() if options.ignore_eos else self.end_ids)
        if has_grammar and (options.min_tokens or options.ignore_eos or not stop_ids):
            raise RequestError("a constrained reply must be free to end: drop min_tokens and ignore_eos", "min_tokens")
        if options.min_tokens and len(stop_ids) == self.vocab_size:
            raise RequestError("min_tokens leaves no token to sample", "min_tokens")
        constraint = None
        if has_grammar or (reasoning and reasoning.budget is not None):
            if not self.tokenizer.pieces:
                raise RequestError("structured output needs a tokenizer (--skip-tokenizer-init)", "response_format")
            constraint = Constraint(tokenizer=str(self.folder), reasoning=reasoning)
        values = self._defaults | {key: value for key in MODEL_DEFAULTS if (value := getattr(options, key)) is not None}
        if values.get("top_p") == 0:  # keeps the best token alone
            values |= {"top_p": 1.0, "top_k": 1}
        if not 0 < values.get("top_k", 0) < self.vocab_size:
            values["top_k"] = 0
        return Sampling(
            **values,
            max_tokens=1,
            min_tokens=options.min_tokens or 0,
            stop_token_ids=tuple(sorted(stop_ids)),
            logit_bias={id: min(max(bias, -100.0), 100.0) for id, bias in (options.logit_bias or {}).items()},
            logprobs=self.alternatives(logprobs, "logprobs"),
            prompt_logprobs=self.alternatives(options.prompt_logprobs, "prompt_logprobs"),
            constraint=constraint,
        )

    def _decoding(self, options: Options, pieces: list[bytes], validator: Validator | None) -> Decoding:
        stops = [stop for stop in ([options.stop] if isinstance(options.stop, str) else options.stop or []) if stop]
        if stops and not self.tokenizer.pieces:
            raise RequestError("stop strings need a tokenizer (--skip-tokenizer-init): use stop_token_ids", "stop")
        return Decoding(
            self._all_pieces if options.skip_special_tokens is False else pieces,
            Markers(stops) if stops else None,
            bool(options.include_stop_str_in_output),
            frozenset(options.stop_token_ids or ()),
            validator,
        )

    def _choices(
        self,
        prompt: Prompt,
        options: Options,
        default_max_tokens: int | None,
        sampling: Sampling,
        decoding: Decoding,
        parser: Callable[[], ReplyParser | None],
    ) -> list[Choice]:
        if not prompt.ids:
            raise RequestError("the prompt is empty", "prompt")
        if options.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1, except with echo", "max_tokens")
        room = self.max_model_len - len(prompt.ids)
        asked = options.max_tokens or 1
        if asked > room:
            raise ContextOverflow(
                f"This model's maximum context length is {self.max_model_len} tokens, but the prompt has "
                f"{len(prompt.ids)} and the reply needs room for {asked}",
                "max_tokens" if room > 0 else "prompt",
                len(prompt.ids) + asked,
                self.max_model_len,
            )
        most = min(options.max_tokens or default_max_tokens or room, self._most_tokens or room, room)
        if sampling.min_tokens > most:
            raise RequestError(f"min_tokens is {sampling.min_tokens}, but the reply is limited to {most}", "min_tokens")
        first = replace(sampling, max_tokens=most, seed=options.seed)
        others = [  # they find the prompt in the prefix cache, and its logprobs in `prompt`
            replace(first, seed=_seed(options.seed, index), prompt_logprobs=None) for index in range(1, options.n or 1)
        ]
        return [Choice(prompt, one, decoding, parser()) for one in (first, *others)]


def _seed(seed: int | None, index: int) -> int | None:
    """Hashed, because with `seed + index` the requests with seeds 1 and 2 would share choices."""
    if seed is None:
        return None
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest(), signed=True)
