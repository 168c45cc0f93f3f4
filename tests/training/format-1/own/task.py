import torch
from transformers import AutoModel

import zlaunch


class Stored(zlaunch.CustomTask):
    def models(self):
        self.body, self.head = self.load(AutoModel, self.spec.model.path), torch.nn.Linear(4, 1)
        return {"body": self.body, "head": self.head}

    def data(self, rows):
        return range(3, 10)

    def loss(self, batch, device):
        hidden = self.body(torch.tensor([[1, token] for token in batch.examples])).last_hidden_state
        return self.head(hidden[:, -1]).square().sum()
