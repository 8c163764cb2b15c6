export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Runs `work` one at a time. However often it is asked for meanwhile, it runs once more, `pauseMs` later. */
export function coalesced(work, pauseMs = 0) {
  let isRunning = false;
  let isWanted = false;
  return async () => {
    isWanted = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isWanted) {
        isWanted = false;
        await work();
        if (pauseMs) await sleep(pauseMs);
      }
    } finally {
      isRunning = false;
    }
  };
}
