"""From a body's fields to choices for the engine and the reply that will show them. All of it may run in a thread."""

from msgspec.structs import replace

from mlaserve.server.api.chat_reply import ChatReply
from mlaserve.server.api.completion_reply import CompletionReply
from mlaserve.server.api.encoding import Json, encode, json_array
from mlaserve.server.api.messages.conversation import messages_conversation
from mlaserve.server.api.messages.protocol import read_messages_request
from mlaserve.server.api.messages.reply import MessagesReply
from mlaserve.server.api.protocol import (
    MAX_CHOICES,
    MAX_PROMPT_TOKENS,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
    read_generation,
)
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

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default


class Preparation:
    """Of one request. Each public method is a route's."""

    def __init__(
        self, translator: Translator, model_names: list[str], id: str, fields: Json, checks: list[GrammarTrial]
    ) -> None:
        self._translator = translator
        self._model_names = model_names
        self._id = id
        self.fields = fields
        self._checks = checks  # gains those that the request's grammar starts
        self._scheduling = convert(fields, Scheduling)

    def completions(self) -> Reply:
        """Continue prompts of text or token ids."""
        translator = self._translator
        if self.fields.get("thinking_token_budget") not in (None, -1):
            raise RequestError("thinking_token_budget is supported only in chat", "thinking_token_budget")
        request = read_generation(self.fields, CompletionRequest)
        model = model_name(request.model, self._model_names)
        prompts = request.prompts()
        request.normalize()
        if len(prompts) * (request.n or 1) > MAX_CHOICES:
            raise RequestError(f"prompts times n exceeds the limit of {MAX_CHOICES}", "prompt")
        logprobs = None if request.logprobs is None or request.logprobs is False else int(request.logprobs)
        logprobs = translator.alternatives(logprobs, "logprobs")
        request.prompt_logprobs = translator.alternatives(request.prompt_logprobs, "prompt_logprobs")
        request.prompt = ""  # the reply keeps the request, and needs only the prompts' tokens
        options = request
        if request.echo and logprobs is not None:
            options = replace(options, prompt_logprobs=max(logprobs, request.prompt_logprobs or 0))
        if request.echo and request.max_tokens == 0:
            options = replace(options, max_tokens=1)
        choices = translator.complete(
            prompts,
            options,
            logprobs=logprobs,
            default_max_tokens=_COMPLETION_MAX_TOKENS,
            add_special_tokens=request.add_special_tokens,
            checks=self._checks,
            cache_salt=self._scheduling.cache_salt,
        )
        return self._scheduled(CompletionReply(self._id, model, request, choices, translator.tokenizer))

    def chat_completions(self) -> Reply:
        """Answer a conversation."""
        translator = self._translator
        request = read_generation(self.fields, ChatRequest)
        model = model_name(request.model, self._model_names)
        request.normalize()
        if request.echo:
            raise RequestError("echo is not supported in chat: use prompt_logprobs or /v1/completions", "echo")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = translator.alternatives(request.top_logprobs or 0, "top_logprobs") if request.logprobs else None
        request.prompt_logprobs = translator.alternatives(request.prompt_logprobs, "prompt_logprobs")
        choices = translator.chat(
            convert(self.fields, Conversation),
            request,
            logprobs=logprobs,
            checks=self._checks,
            cache_salt=self._scheduling.cache_salt,
        )
        return self._scheduled(ChatReply(self._id, model, request, choices, translator.tokenizer))

    def render_completions(self) -> bytes:
        """The token ids that /v1/completions would continue, for each prompt."""
        return encode(self._rendered(self.completions()))

    def render_chat(self) -> bytes:
        """The token ids that /v1/chat/completions would continue."""
        (prompt,) = self._rendered(self.chat_completions())
        return encode(prompt)

    def messages(self) -> Reply:
        """Answer a conversation in the form of Anthropic's Messages API."""
        request = read_messages_request(self.fields)
        model = model_name(request.model, self._model_names)
        conversation = messages_conversation(request, self._translator.parses_reasoning)
        choice = self._agent_choice(conversation, request)
        return self._scheduled(MessagesReply(self._id, model, request, choice, self._translator.max_model_len))

    def count_tokens(self) -> Json:
        """The length of the prompt that /v1/messages would make."""
        request = read_messages_request(self.fields)
        model_name(request.model, self._model_names)
        conversation = messages_conversation(request, self._translator.parses_reasoning)
        return {"input_tokens": self._prompt_length(conversation)}

    def responses(self) -> Reply:
        """Answer a conversation in the form of OpenAI's Responses API. Nothing is stored."""
        request = read_responses_request(self.fields)
        model = model_name(request.model, self._model_names)
        toolbox = Toolbox(request)
        choice = self._agent_choice(responses_conversation(request, toolbox), request)
        return self._scheduled(ResponsesReply(self._id, model, self.fields, request, choice, toolbox.names))

    def input_tokens(self) -> Json:
        """The length of the prompt that /v1/responses would make."""
        request = read_responses_request(self.fields)
        model_name(request.model, self._model_names)
        conversation = responses_conversation(request, Toolbox(request))
        return {"object": "response.input_tokens", "input_tokens": self._prompt_length(conversation)}

    def tokenize(self) -> bytes:
        """The token ids of a prompt or a conversation."""
        request = convert(self.fields, TokenizeRequest)
        translator = self._translator
        model_name(request.model, self._model_names)
        if request.prompt is not None:
            windows, _ = translator.text_windows(request.prompt, request.add_special_tokens)
        elif self.fields.get("messages") is not None:
            windows = translator.chat_windows(
                convert(self.fields, Conversation), cache_salt=self._scheduling.cache_salt
            )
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

    def detokenize(self) -> bytes:
        """The text of token ids."""
        request = convert(self.fields, DetokenizeRequest)
        model_name(request.model, self._model_names)
        if not self._translator.tokenizer.pieces:
            raise RequestError("this server runs without a tokenizer (--skip-tokenizer-init)")
        self._translator.check_ids(request.tokens, "tokens")
        return encode({"prompt": self._translator.tokenizer.decode(request.tokens)})

    def _agent_choice(self, conversation: Conversation, options: Options) -> Choice:
        """Agents ask for one large `max_tokens` whatever the model, so here the context may lower it."""
        (choice,) = self._translator.chat(
            conversation,
            replace(options, max_tokens=None),
            logprobs=None,
            default_max_tokens=options.max_tokens,
            checks=self._checks,
            cache_salt=self._scheduling.cache_salt,
        )
        return choice

    def _rendered(self, reply: Reply) -> list[Json]:
        firsts = reply.choices[:: reply.n]  # each prompt's first choice
        return [{"request_id": self._id, "model": reply.model, "token_ids": choice.prompt.ids} for choice in firsts]

    def _prompt_length(self, conversation: Conversation) -> int:
        return sum(map(len, self._translator.chat_windows(conversation, cache_salt=self._scheduling.cache_salt)))

    def _scheduled(self, reply: Reply) -> Reply:
        if sum(len(choice.prompt.ids) for choice in reply.choices) > MAX_PROMPT_TOKENS:
            raise RequestError(f"the prompts of all choices together exceed {MAX_PROMPT_TOKENS} tokens", "n")
        self._translator.schedule(reply.choices, self._scheduling)
        return reply


def model_name(asked: str | None, served: list[str]) -> str:
    if asked and asked not in served:
        raise RequestError(f"The model `{asked[:200]}` does not exist; this is {served[0]}", "model", 404)
    return asked or served[0]
