// Makes requests only while the tab is visible. A browser has six connections to a server, which all its tabs share.

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Call `step` again and again while the tab is visible, until it returns true. Hiding the tab aborts its signal.
// After any other failure, `onError` is called and the next step waits a little.
export async function whileVisible(step, onError) {
  for (let failures = 0; ; ) {
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const hiding = new AbortController();
    const abort = () => hiding.abort();
    document.addEventListener("visibilitychange", abort);
    window.addEventListener("pagehide", abort);
    try {
      if (await step(hiding.signal)) return;
      failures = 0;
    } catch (error) {
      if (hiding.signal.aborted) continue;
      onError(error);
      await sleep(Math.min(++failures, 5));
    } finally {
      document.removeEventListener("visibilitychange", abort);
      window.removeEventListener("pagehide", abort);
    }
  }
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  // Read the message from an error of the API, or from an error page.
  static async of(response) {
    const text = await response.text();
    const isJson = response.headers.get("Content-Type")?.includes("json");
    const message = isJson ? JSON.parse(text).error : parse(text).getElementById("message")?.textContent;
    return new Refusal(response.status, message ?? response.statusText);
  }
}
