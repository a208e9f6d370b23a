"""The routes that take a body: each turns it into choices for the engine and a reply, or answers at once."""

from collections.abc import Callable

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from mlaserve.server.api import protocol
from mlaserve.server.api.answer import Answer
from mlaserve.server.api.bodies import BodyReader
from mlaserve.server.api.chat_reply import ChatReply
from mlaserve.server.api.completion_reply import CompletionReply
from mlaserve.server.api.dispatcher import Dispatcher
from mlaserve.server.api.encoding import Json, encode, json_array, json_response
from mlaserve.server.api.messages.conversation import messages_conversation
from mlaserve.server.api.messages.protocol import read_messages_request
from mlaserve.server.api.messages.reply import MessagesReply
from mlaserve.server.api.protocol import MAX_CHOICES, MAX_PROMPT_TOKENS, read_generation
from mlaserve.server.api.replies import Reply
from mlaserve.server.api.responses.conversation import responses_conversation
from mlaserve.server.api.responses.protocol import read_responses_request
from mlaserve.server.api.responses.reply import ResponsesReply
from mlaserve.server.api.responses.tools import Toolbox
from mlaserve.server.text.choice import Choice
from mlaserve.server.text.errors import RequestError
from mlaserve.server.text.grammars import GrammarTrial
from mlaserve.server.text.params import Conversation, Options, Scheduling, convert
from mlaserve.server.text.translator import Translator

# Takes a body's fields, the request's id, and a list for the grammar checks that it starts. May run in a thread.
Prepare = Callable[[Json, str, list[GrammarTrial]], Reply]


class Handlers:
    def __init__(self, translator: Translator, dispatcher: Dispatcher, names: list[str]) -> None:
        self._translator = translator
        self._dispatcher = dispatcher
        self._names = names
        self._bodies = BodyReader()

    async def completions(self, request: Request) -> Response:
        """Continue prompts of text or token ids."""
        return await self._generate(request, self._complete)

    async def chat_completions(self, request: Request) -> Response:
        """Answer a conversation."""
        return await self._generate(request, self._chat)

    async def messages(self, request: Request) -> Response:
        """Answer a conversation in the form of Anthropic's Messages API."""
        return await self._generate(request, self._messages)

    async def count_tokens(self, request: Request) -> Response:
        """The length of the prompt that /v1/messages would make."""
        return json_response(await self._bodies.process(request, self._count_tokens))

    async def responses(self, request: Request) -> Response:
        """Answer a conversation in the form of OpenAI's Responses API. Nothing is stored."""
        return await self._generate(request, self._responses)

    async def input_tokens(self, request: Request) -> Response:
        """The length of the prompt that /v1/responses would make."""
        return json_response(await self._bodies.process(request, self._input_tokens))

    async def tokenize(self, request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return json_response(await self._bodies.process(request, self._tokenize))

    async def detokenize(self, request: Request) -> Response:
        """The text of token ids."""
        return json_response(await self._bodies.process(request, self._detokenize))

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self._names:
            raise RequestError(f"The model `{asked[:200]}` does not exist; this is {self._names[0]}", "model", 404)
        return asked or self._names[0]

    async def _generate(self, request: Request, prepare: Prepare) -> Response:
        self._dispatcher.check_room(1)
        record = request.scope["record"]
        checks: list[GrammarTrial] = []

        def work(fields: Json) -> Reply:
            scheduling = convert(fields, Scheduling)
            reply = prepare(fields, record.id, checks)
            if sum(len(choice.prompt.ids) for choice in reply.choices) > MAX_PROMPT_TOKENS:
                raise RequestError(f"the prompts of all choices together exceed {MAX_PROMPT_TOKENS} tokens", "n")
            self._translator.schedule(reply.choices, scheduling)
            return reply

        reply = await self._bodies.process(request, work, checks)
        return Answer(self._dispatcher, self._dispatcher.submit(reply, record.arrived))

    def _complete(self, fields: Json, id: str, checks: list[GrammarTrial]) -> Reply:
        request = read_generation(fields, protocol.CompletionRequest)
        name = self.model_name(request.model)
        prompts = request.prompts()
        request.normalize()
        if len(prompts) * (request.n or 1) > MAX_CHOICES:
            raise RequestError(f"prompts times n exceeds the limit of {MAX_CHOICES}", "prompt")
        logprobs = None if request.logprobs is None or request.logprobs is False else int(request.logprobs)
        logprobs = self._translator.alternatives(logprobs, "logprobs")
        request.prompt_logprobs = self._translator.alternatives(request.prompt_logprobs, "prompt_logprobs")
        request.prompt = ""  # the reply keeps the request, and needs only the prompts' tokens
        options = request
        if request.echo and logprobs is not None:
            options = replace(options, prompt_logprobs=max(logprobs, request.prompt_logprobs or 0))
        if request.echo and request.max_tokens == 0:
            options = replace(options, max_tokens=1)
        choices = self._translator.complete(
            prompts,
            options,
            logprobs=logprobs,
            default_max_tokens=16,
            add_special_tokens=request.add_special_tokens,
            checks=checks,
            cache_salt=_cache_salt(fields),
        )
        return CompletionReply(id, name, request, choices, self._translator.tokenizer)

    def _chat(self, fields: Json, id: str, checks: list[GrammarTrial]) -> Reply:
        request = read_generation(fields, protocol.ChatRequest)
        name = self.model_name(request.model)
        request.normalize()
        if request.echo:
            raise RequestError("echo is not supported in chat: use prompt_logprobs or /v1/completions", "echo")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = None
        if request.logprobs:
            logprobs = self._translator.alternatives(request.top_logprobs or 0, "top_logprobs")
        request.prompt_logprobs = self._translator.alternatives(request.prompt_logprobs, "prompt_logprobs")
        choices = self._translator.chat(
            convert(fields, Conversation), request, logprobs=logprobs, checks=checks, cache_salt=_cache_salt(fields)
        )
        return ChatReply(id, name, request, choices, self._translator.tokenizer)

    def _messages(self, fields: Json, id: str, checks: list[GrammarTrial]) -> Reply:
        request = read_messages_request(fields)
        name = self.model_name(request.model)
        conversation = messages_conversation(request, self._translator.parses_reasoning)
        choice = self._agent_choice(conversation, request, checks, _cache_salt(fields))
        return MessagesReply(id, name, request, choice, self._translator.max_model_len)

    def _count_tokens(self, fields: Json) -> Json:
        request = read_messages_request(fields)
        self.model_name(request.model)
        conversation = messages_conversation(request, self._translator.parses_reasoning)
        return {"input_tokens": self._prompt_length(conversation, _cache_salt(fields))}

    def _responses(self, fields: Json, id: str, checks: list[GrammarTrial]) -> Reply:
        request = read_responses_request(fields)
        name = self.model_name(request.model)
        toolbox = Toolbox(request)
        choice = self._agent_choice(responses_conversation(request, toolbox), request, checks, _cache_salt(fields))
        return ResponsesReply(id, name, fields, request, choice, toolbox.names)

    def _input_tokens(self, fields: Json) -> Json:
        request = read_responses_request(fields)
        self.model_name(request.model)
        conversation = responses_conversation(request, Toolbox(request))
        return {
            "object": "response.input_tokens",
            "input_tokens": self._prompt_length(conversation, _cache_salt(fields)),
        }

    def _prompt_length(self, conversation: Conversation, cache_salt: str | None) -> int:
        return sum(map(len, self._translator.chat_windows(conversation, cache_salt=cache_salt)))

    def _agent_choice(
        self, conversation: Conversation, options: Options, checks: list[GrammarTrial], cache_salt: str | None
    ) -> Choice:
        """Agents ask for one large `max_tokens` whatever the model, so here the context may lower it."""
        (choice,) = self._translator.chat(
            conversation,
            replace(options, max_tokens=None),
            logprobs=None,
            default_max_tokens=options.max_tokens,
            checks=checks,
            cache_salt=cache_salt,
        )
        return choice

    def _tokenize(self, fields: Json) -> bytes:
        request = convert(fields, protocol.TokenizeRequest)
        translator = self._translator
        self.model_name(request.model)
        if request.prompt is not None:
            windows, _ = translator.text_windows(request.prompt, request.add_special_tokens)
        elif fields.get("messages") is not None:
            windows = translator.chat_windows(convert(fields, Conversation), cache_salt=_cache_salt(fields))
        else:
            raise RequestError("give a prompt or messages", "prompt")
        count = 0
        ids = bytearray()  # as JSON, which takes a tenth of the memory of a list
        labels = bytearray()
        for window in filter(None, windows):
            comma = b"," if count else b""
            count += len(window)
            ids += comma + encode(window)[1:-1]
            if request.return_token_strs:
                labels += comma + encode(list(map(translator.tokenizer.label, window)))[1:-1]
        return encode(
            {
                "tokens": json_array(ids),
                "count": count,
                "max_model_len": translator.max_model_len,
                "token_strs": json_array(labels) if request.return_token_strs else None,
            }
        )

    def _detokenize(self, fields: Json) -> bytes:
        request = convert(fields, protocol.DetokenizeRequest)
        self.model_name(request.model)
        if not self._translator.tokenizer.pieces:
            raise RequestError("this server runs without a tokenizer (--skip-tokenizer-init)")
        self._translator.check_ids(request.tokens, "tokens")
        return encode({"prompt": self._translator.tokenizer.decode(request.tokens)})


def _cache_salt(fields: Json) -> str | None:
    return convert(fields, Scheduling).cache_salt
