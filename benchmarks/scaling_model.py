"""A model, not a measurement, of SSD300 on several GPUs and machines. Prints the manual's tables.

No copy is taken to overlap another, so it errs on the slow side.
"""

MODEL_GB = 0.105
COMPUTE_S = 0.160  # assumed: 16 images at 100 a second on one card
HOST_SUM_GB_S = 13.0  # one np.add over 105 MB in 8 ms
BUSES_GB_S = {"PCIe 3 x8": 6.0, "PCIe 3 x16": 12.0, "PCIe 4 x16": 25.0}
NETWORKS_GB_S = {"1 Gbit": 0.117, "10 Gbit": 1.17}


def step_seconds(n_gpus, bus):
    """Weights down and up, gradients down and up, and one pass on the host for each further GPU."""
    return COMPUTE_S + 4 * MODEL_GB / bus + (n_gpus - 1) * MODEL_GB / HOST_SUM_GB_S


def allreduce_seconds(n_machines, network):
    return 2 * (n_machines - 1) / n_machines * MODEL_GB / network


def main():
    print("Speed-up over one GPU, on 2, 4 and 8 GPUs")
    for name, bus in BUSES_GB_S.items():
        print(f"  {name:<12}", *(f"{n * COMPUTE_S / step_seconds(n, bus):5.1f}" for n in (2, 4, 8)))
    print("Speed-up over one machine with 2 GPUs on PCIe 3 x16, on 2, 4 and 8 machines")
    alone = step_seconds(2, BUSES_GB_S["PCIe 3 x16"])
    for name, network in NETWORKS_GB_S.items():
        gains = (n * alone / (alone + allreduce_seconds(n, network)) for n in (2, 4, 8))
        print(f"  {name:<12}", *(f"{gain:5.1f}" for gain in gains))


if __name__ == "__main__":
    main()
