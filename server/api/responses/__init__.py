"""OpenAI's Responses API without its stored state, as a translation to and from the one conversation."""
