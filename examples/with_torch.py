"""Race any optimizer of torch.optim: gdbench compare mnist-5k --solver examples/with_torch.py:radam"""

import torch


def radam(task, step, beta=0.9):
    weights = torch.from_numpy(task.weights)
    optimizer = torch.optim.RAdam([weights], lr=step, betas=(beta, 0.999))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, task.schedule)
    for rows in task.batches():
        weights.grad = torch.from_numpy(task.gradient(weights, rows))
        optimizer.step()
        scheduler.step()
        yield weights
