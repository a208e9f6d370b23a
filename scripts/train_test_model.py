"""Train the test model: a stock transformers DeepSeek-V3 of 7 MB, on word problems made up as it goes.

    python scripts/train_test_model.py server/testmodel

transformers then reloads it and scores it on unseen problems: whole, without a page of its prompt and without its
routed experts. The scores go into training.json.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from make_checkpoint import save_tokenizer
from quantize import write_json
from safetensors.torch import save_file
from testmodel import scoring
from testmodel.data import make_tokenizer
from testmodel.network import CONFIG, Trainee
from testmodel.training import SEED, train

from mlaserve.server.testmodel import problems

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'user' %}{{ " + json.dumps(problems.CUE) + " }}"
    "{% elif message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
)


def save(model: Trainee, folder: Path) -> None:
    save_file(model.checkpoint(), folder / "model.safetensors", metadata={"format": "pt"})
    save_tokenizer(folder, make_tokenizer(), CHAT_TEMPLATE, CONFIG["max_position_embeddings"])
    write_json(folder / "generation_config.json", {key: CONFIG[key] for key in ("bos_token_id", "eos_token_id")})
    sizes = {"vocab_size": model.main.config.vocab_size, "torch_dtype": "bfloat16"}
    write_json(folder / "config.json", {"model_type": "deepseek_v3"} | CONFIG | sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=110, help="of training (110)")
    parser.add_argument("--batch-tokens", type=int, default=12288)
    parser.add_argument("--problems", type=int, default=500, help="how many to score (500)")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(SEED)
    transformers.logging.set_verbosity_error()  # about the draft layer, which it does not load
    gpu = args.device == "cuda"
    model = Trainee(make_tokenizer().get_vocab_size())
    work = train(model, args.device, args.seconds, args.batch_tokens, workers=3 if gpu else 0)
    save(model, args.folder)
    scores = scoring.ablations(args.folder, args.device, problems.make_problems(args.problems))
    machine = {"device": torch.cuda.get_device_name() if gpu else "cpu", "torch": str(torch.__version__)}
    write_json(args.folder / "training.json", work | machine | {"problems": args.problems, "scores": scores})
    print(scores)
    if scores["whole"] < 0.9:
        raise SystemExit("error: it solves less than 90% of the problems; train for longer")


if __name__ == "__main__":
    main()
