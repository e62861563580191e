"""Train a model for a few steps on its own samples from Lathe, and check that Lathe then equals a fresh start.

    python tools/rl_loop.py --lathe ./lathe

Each step samples replies from the server, puts the server to sleep, takes a policy-gradient step in PyTorch, saves the
model over the folder that the server started from, reloads it, and wakes the server. The reward is for short words.
At the end, a second server starts from that folder. Both must give the same fingerprint, tokens and logprobs.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS = ["What is a lathe?", "Why is the sky blue?"]
GROUP = 6  # replies to each question
MAX_TOKENS = 32
LEARNING_RATE = 2e-5


@dataclass
class Server:
    url: str
    key: str

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body or {}).encode(), headers)
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            sys.exit(f"{path} gave status {error.code}: {error.read().decode()}")

    def sample(self, question: str, seed: int) -> Any:
        """Sample from the model's own distribution, which is the one that the gradient is taken for."""
        settings = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1, "max_tokens": MAX_TOKENS}
        messages = [{"role": "user", "content": question}]
        request = {"messages": messages, "n": GROUP, "seed": seed, "logprobs": True, "return_token_ids": True}
        return self.post("/v1/chat/completions", {"model": "policy", **request, **settings})


@contextmanager
def serve(lathe: str, folder: Path) -> Iterator[Server]:
    key = secrets.token_hex()
    flags = ["--port", "0", "--served-model-name", "policy", "--max-model-len", "512", "--enable-sleep-mode"]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([lathe, "serve", folder, *flags], stderr=log, env=os.environ | {"VLLM_API_KEY": key})
        try:
            while not (ready := re.search(r"address\W+(http://[\d.:]+)", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield Server(ready[1], key)
        finally:
            process.terminate()
            process.wait()


def reward(text: str) -> float:
    """Return minus the mean length of a reply's words."""
    return -len(text) / max(len(text.split()), 1)


def backpropagate(model: Any, reply: Any) -> float:
    """Add one group's REINFORCE gradient, with the group's mean reward as the baseline. Return that mean."""
    prompt = reply["prompt_token_ids"]
    replies = [choice["token_ids"] for choice in reply["choices"]]
    lengths = torch.tensor([float(len(tokens)) for tokens in replies])
    rewards = torch.tensor([reward(choice["message"]["content"] or "") for choice in reply["choices"]])
    advantages = rewards - rewards.mean()
    longest = int(lengths.max())
    batch = torch.tensor([prompt + tokens + [0] * (longest - len(tokens)) for tokens in replies])
    logits = model(batch[:, :-1], logits_to_keep=longest).logits
    logprobs = logits.log_softmax(-1).gather(-1, batch[:, -longest:, None])[..., 0]
    in_reply = torch.arange(longest) < lengths[:, None]
    loss = -(advantages * (logprobs * in_reply).sum(-1)).mean()
    loss.backward()
    return float(rewards.mean())


def save(model: Any, folder: Path) -> None:
    """Training keeps FP32 weights, and the server has BF16. A reload cannot change the type."""
    deepcopy(model).to(torch.bfloat16).save_pretrained(folder)


def probe(server: Server) -> list[tuple[str, Any]]:
    """Return the fingerprints and choices of some replies. JSON holds each FP32 logprob exactly."""
    replies = [server.sample(question, seed=1000) for question in QUESTIONS]
    return [(reply["system_fingerprint"], reply["choices"]) for reply in replies]


def train(server: Server, model: Any, folder: Path, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for step in range(steps):
        replies = [server.sample(question, seed=step) for question in QUESTIONS]
        server.post("/sleep?level=2")  # on a GPU, the trainer can now use the server's memory
        rewards = [backpropagate(model, reply) for reply in replies]
        optimizer.step()
        optimizer.zero_grad()
        save(model, folder)
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        server.post("/wake_up")
        mean = sum(rewards) / len(rewards)
        print(f"step {step}: sampled from {replies[0]['system_fingerprint']}, mean reward {mean:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lathe", default="lathe", help="the program to run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
        save(model, folder)
        with serve(args.lathe, folder) as server:
            before = probe(server)
            train(server, model, folder, args.steps)
            reloaded = probe(server)
        with serve(args.lathe, folder) as server:
            fresh = probe(server)

    if reloaded[0][1] == before[0][1]:
        sys.exit("training has changed no reply, so the comparison would show nothing")
    if reloaded != fresh:
        sys.exit(f"the reloaded server ({reloaded[0][0]}) differs from a fresh start ({fresh[0][0]})")
    tokens = sum(len(choice["token_ids"]) for _, choices in fresh for choice in choices)
    print(f"the reloaded server equals a fresh start: {fresh[0][0]}, and all {tokens} tokens with their logprobs")


if __name__ == "__main__":
    main()
