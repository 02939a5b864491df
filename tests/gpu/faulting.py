"""Make a kernel fault, and print the errors that follow. It runs alone, as a fault ends a process's use of CUDA."""

import contextlib

import torch

import dnnkit as dk

if __name__ == "__main__":
    x, w, out = (torch.ones(shape, device="cuda") for shape in ((2, 8, 1024, 1024), (8, 8, 1, 1), (2, 8, 1024, 1024)))
    healthy, healthy_out = torch.ones(2, 1, 8, 4, 4, device="cuda")
    dk.conv(healthy, w, out=healthy_out)
    plan = dk.plan(dk.conv, x, w, out=out)

    # The address of memory that has gone back to the driver, as a tensor from a careless extension might hold.
    address, shape, steps = x.data_ptr(), x.shape, x.stride()
    storage = torch._C._construct_storage_from_data_pointer(address, x.device, x.nbytes)
    dangling = w.new_empty(0).set_(storage, 0, shape, steps)
    del x
    torch.cuda.empty_cache()

    for call in (lambda: plan(dangling, w, out=out), lambda: dk.conv(healthy, w, out=healthy_out)):
        try:
            call()
            print("no error")
        except dk.DeviceError as error:
            print(error)
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()
