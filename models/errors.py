"""The one exception that means "your input cannot be served", as opposed to a bug."""


class ConfigError(ValueError):
    """A flag, layout or checkpoint is unusable. The message names the cause and is shown without a traceback."""
