"""Word problems for the test model, from a seed.

    It is May. Ada is in Brimley. The linen costs 17 coins. [...] What does Ada pay?
    Answer: Ada is in Brimley. In May Brimley sells linen. The linen costs 17 coins. The answer is 17.

The month, the town and the price lie anywhere in a prompt of three or four 64-token pages. What a town sells in a
month is never stated: the model has to know it. Changing the words or `sold` needs a newly trained model.
"""

import random
import re
from dataclasses import dataclass

NAMES = (  # noqa: SIM905
    "Ada Ben Cleo Dev Eva Finn Gus Hana Ivo Jade Kai Lena Milo Nora Otis Pia Quin Rosa Sam Tess Uma Vic Wren Yuri"
).split()
TOWNS = tuple(
    start + end for start in ("Ash", "Brim", "Cold", "Dun", "Elm", "Fern") for end in ("by", "ford", "ley", "wick")
)
GOODS = (  # noqa: SIM905
    "salt wool tea rice silk honey flour cheese soap rope ink glass oil wax corn coal tin paper linen sugar cider "
    "pepper timber butter"
).split()
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
PRICES = range(10, 100)
PEOPLE = range(14, 22)  # each adds 11 tokens to a prompt

CUE = "\nAnswer:"  # ends a prompt; the chat template adds it to a user's message
ANSWER_PATTERN = r"The answer is (\d+)\."
MAX_REPLY_TOKENS = 32
LONGEST_EXCHANGE = 11 * PEOPLE[-1] + 13 + MAX_REPLY_TOKENS  # tokens of a prompt and its reply


def _shuffled(items: list[str], source: random.Random) -> list[str]:
    """Of all its methods, only `random()` is promised to give the same values in every version of Python."""
    return sorted(items, key=lambda _: source.random())


_SOLD = {month: dict(zip(TOWNS, _shuffled(GOODS, random.Random(month)), strict=True)) for month in MONTHS}


def sold(month: str, town: str) -> str:
    """The table that the model memorises. In one month, no two towns sell the same."""
    return _SOLD[month][town]


@dataclass(frozen=True)
class Visit:
    """One person's three facts. Like all sentences here, each starts with a space."""

    name: str
    month: str
    town: str
    price: int

    @property
    def place(self) -> str:
        return f" {self.name} is in {self.town}."

    @property
    def trade(self) -> str:
        return f" In {self.month} {self.town} sells {sold(self.month, self.town)}."

    @property
    def cost(self) -> str:
        return f" The {sold(self.month, self.town)} costs {self.price} coins."

    @property
    def question(self) -> str:
        return f" What does {self.name} pay?"

    @property
    def reply(self) -> str:
        return f"{self.place}{self.trade}{self.cost} The answer is {self.price}."


def make_story(source: random.Random, people: int) -> tuple[str, list[Visit]]:
    """The stated facts in a random order, and the visits that they describe."""
    month = _shuffled(MONTHS, source)[0]
    pairs = zip(_shuffled(NAMES, source)[:people], _shuffled(list(TOWNS), source), strict=False)
    visits = [Visit(name, month, town, PRICES[int(source.random() * len(PRICES))]) for name, town in pairs]
    facts = _shuffled([fact for visit in visits for fact in (visit.place, visit.cost)], source)
    return f"It is {month}." + "".join(facts), visits


@dataclass(frozen=True)
class Problem:
    question: str  # the user's message in a chat
    reply: str  # the worked answer that follows `prompt`, before EOS
    answer: str

    @property
    def prompt(self) -> str:
        return self.question + CUE

    def is_solved_by(self, text: str) -> bool:
        match = re.search(ANSWER_PATTERN, text)
        return match is not None and match[1] == self.answer


def make_problems(count: int, seed: int = 0) -> list[Problem]:
    """A smaller count gives the first of the same problems. Training draws from other seeds than these."""
    source = random.Random(f"problems {seed}")
    problems = []
    for index in range(count):
        story, (visit, *_) = make_story(source, PEOPLE[index % len(PEOPLE)])
        problems.append(Problem(story + visit.question, visit.reply, str(visit.price)))
    return problems
