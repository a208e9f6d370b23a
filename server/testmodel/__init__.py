"""A tiny trained DeepSeek-V3 and the word problems that it solves. This folder is also its checkpoint.

Random weights cannot show a loss of accuracy, and these can. The shapes are not those of a real model.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
