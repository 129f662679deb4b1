"""Teaches GPT-2 a few sentences, with Castiron's attention and its dropout in place of PyTorch's."""

import torch
import transformers

from castiron import ops

MODEL = "openai-community/gpt2"
TEXTS = [
    "The keeper of the lighthouse lights the lamp at dusk and trims its wick at midnight.",
    "In fog, the keeper of the lighthouse sounds the horn twice a minute.",
    "The supply boat comes on the first Monday of each month, if the sea allows.",
]

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)  # Castiron's masks follow it too.

attention = ops.register_attention()
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=attention).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

for step in range(1, 9):
    with torch.autocast(device, torch.bfloat16):
        loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
