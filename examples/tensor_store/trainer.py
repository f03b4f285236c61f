"""Trains a model of the Hugging Face hub, and publishes it after each step: python trainer.py

It needs torch and transformers. To show that the workers have each version exactly, it waits for
their logits and compares them with its own. A real trainer would go straight on.
"""

import argparse
import multiprocessing

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from worker import PROMPT, next_token_logits, work

import rdmacm_core as rdma
from rdmacm_core.tensors import Publisher


def main(name: str, url: str, workers: int, steps: int) -> None:
    with rdma.Agent(url) as agent, Publisher(agent) as publisher:
        context, pipes = multiprocessing.get_context("spawn"), []
        for _ in range(workers):
            ours, theirs = context.Pipe()
            arguments = name, publisher.handle, steps, theirs
            context.Process(target=work, args=arguments, daemon=True).start()
            theirs.close()
            pipes.append(ours)

        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        text = tokenizer(f"{PROMPT} nothing was torn.", return_tensors="pt").input_ids
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for _ in range(steps):
            optimizer.zero_grad()
            model.train()(text, labels=text).loss.backward()
            optimizer.step()
            version = publisher.publish(model.state_dict())

            logits = next_token_logits(model, name)
            for pipe in pipes:
                their_version, their_logits = pipe.recv()
                assert their_version == version
                torch.testing.assert_close(torch.tensor(their_logits), logits)
            print(
                f"version {version}: {workers} workers agree on a top logit of {logits.max():.4f}"
            )
        for worker in multiprocessing.active_children():
            worker.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", nargs="?", default="distilbert/distilgpt2", metavar="MODEL")
    parser.add_argument("--url", default="rdma://127.0.0.1:0")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    main(**vars(parser.parse_args()))
