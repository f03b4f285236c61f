"""An inference worker, which keeps its model up to date with a trainer's. trainer.py starts it."""

from multiprocessing.connection import Connection

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import rdmacm_core as rdma
from rdmacm_core.tensors import Subscriber

PROMPT = "The weights came over the wire, and"


def next_token_logits(model: PreTrainedModel, name: str) -> torch.Tensor:
    tokens = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**tokens).logits[0, -1]


def work(name: str, handle: rdma.Handle, versions: int, trainer: Connection) -> None:
    # Its weights are random: it never loads the checkpoint.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.float32)
    with rdma.Agent() as agent, Subscriber(agent, handle) as subscriber:
        version = 0
        while version < versions:
            version = subscriber.pull(into=model.state_dict(), after=version, timeout=300)
            trainer.send((version, next_token_logits(model, name).tolist()))
