export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Runs `work` one at a time. However often it is asked for meanwhile, it runs once more, `pauseMs` later.
 * Each call resolves when nothing is left to do.
 */
export function coalesced(work, pauseMs = 0) {
  let running = null;
  let isWanted = false;
  async function run() {
    try {
      while (isWanted) {
        isWanted = false;
        await Promise.resolve().then(work);
        if (pauseMs) await sleep(pauseMs);
      }
    } finally {
      running = null;
    }
  }
  return () => {
    isWanted = true;
    return (running ??= run());
  };
}
