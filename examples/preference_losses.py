"""DPO and GRPO in plain PyTorch, on `token_logprobs`. Each trains a tiny Llama to prefer even tokens.

    python examples/preference_losses.py

It needs `pip install transformers`. Without an accelerator the op runs as plain PyTorch.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import kernport
from kernport.ops import token_logprobs

CLASSES, PROMPT, COMPLETION, GROUP, STEPS = 64, 4, 8, 16, 20


def score(model: Any, ids: Tensor, **options: Any) -> Any:
    """The log-probability of each token of the completion, and 0 for those of the prompt."""
    hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
    target = ids[:, 1:].clone()
    target[:, : PROMPT - 1] = -100
    return token_logprobs(hidden, model.lm_head.weight, target, **options)


def dpo_loss(policy: Any, reference: Any, chosen: Tensor, rejected: Tensor, beta: float = 0.1) -> Tensor:
    ids = torch.cat([chosen, rejected])
    with torch.no_grad():
        baseline = score(reference, ids).logprobs
    chosen_gain, rejected_gain = (score(policy, ids).logprobs - baseline).sum(-1).chunk(2)
    return -F.logsigmoid(beta * (chosen_gain - rejected_gain)).mean()


def grpo_loss(policy: Any, ids: Tensor, sampled: Tensor, rewards: Tensor, clip: float = 0.2) -> Tensor:
    """For one prompt's group, with an entropy bonus. `sampled` are the sampler's log-probabilities."""
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    found = score(policy, ids, entropy=True)
    ratio = (found.logprobs - sampled).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
    return -torch.mean((gain + 0.01 * found.entropy)[:, PROMPT - 1 :])


@torch.no_grad()
def sample(policy: Any) -> tuple[Tensor, Tensor]:
    """A group of completions, and each one's share of even tokens."""
    ids = torch.arange(PROMPT, device=policy.device).repeat(GROUP, 1)
    for _ in range(COMPLETION):
        ids = torch.cat([ids, policy(ids, use_cache=False).logits[:, -1].softmax(-1).multinomial(1)], 1)
    return ids, (ids[:, PROMPT:] % 2 == 0).float().mean(-1)


def train(method: str) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=CLASSES, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    policy = transformers.LlamaForCausalLM(config).to(torch.accelerator.current_accelerator(True) or "cpu")
    kernport.patch(policy)
    reference, optimizer = copy.deepcopy(policy), torch.optim.AdamW(policy.parameters(), 1e-2)
    _, before = sample(policy)
    for _ in range(STEPS):
        ids, rewards = sample(policy)
        if method == "DPO":
            rejected, chosen = ids[rewards.argsort()].chunk(2)
            loss = dpo_loss(policy, reference, chosen, rejected)
        else:
            with torch.no_grad():
                sampled = score(policy, ids).logprobs
            loss = grpo_loss(policy, ids, sampled, rewards)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"{method}: even tokens went from {before.mean():.0%} to {sample(policy)[1].mean():.0%}")


if __name__ == "__main__":
    train("DPO")
    train("GRPO")
