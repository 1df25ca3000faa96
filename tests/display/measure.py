"""What the live dashboard costs in a real kernel: `python -m tests.display.measure`. Takes two minutes."""

import os
import time
import timeit

UPDATES = 1_000_000


def measure():
    import psutil

    from kit.display import Dashboard, dashboard, pictures

    redraws = {pictures.LivePicture: [], dashboard.LiveProgress: []}

    def record(owner, name):
        redraw = getattr(owner, name)

        def timed(*arguments):
            began = time.perf_counter()
            redraw(*arguments)
            redraws[owner].append(time.perf_counter() - began)

        setattr(owner, name, timed)

    with Dashboard(None) as board:
        cpu_time = min(timeit.repeat("board.advance(64)", timer=time.thread_time, globals={"board": board}))
    print(f"advance: {cpu_time:.2f} µs of CPU time")  # Seconds for a million calls.

    record(pictures.LivePicture, "_redraw")
    record(dashboard.LiveProgress, "show")
    began = time.perf_counter()
    with Dashboard(UPDATES) as board:
        for step in range(1, UPDATES + 1):
            time.sleep(5e-5)
            board.advance(64)
            board.log(loss=1 / step, accuracy=step / UPDATES)
            if step % (UPDATES // 10) == 0:
                print(f"{step:>9,} updates: {psutil.Process().memory_info().rss / 1e6:.1f} MB")
        seconds = time.perf_counter() - began
        for owner, costs in redraws.items():
            print(f"{owner.__name__}: {len(costs)} redraws, {sum(costs) / seconds:.2%} of {seconds:.0f} s")


def main():
    from jupyter_client.manager import run_kernel

    def show(message):
        content = message["content"]
        print(content.get("text", "") + "\n".join(content.get("traceback", ())), end="")

    with run_kernel(env=os.environ | {"KIT_PLAIN": "0"}) as kernel:
        kernel.execute_interactive("from tests.display.measure import measure; measure()", output_hook=show)


if __name__ == "__main__":
    main()
