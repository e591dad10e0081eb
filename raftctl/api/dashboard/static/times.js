// Shows times in the visitor's own zone, and keeps ages and running times current without asking the server.

const UNITS = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const FULL = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });

// Format seconds with at most `parts` units, such as "2h 10m".
function duration(seconds, parts) {
  const first = UNITS.findIndex(([, length]) => seconds >= length || length === 1);
  return UNITS.slice(first, first + parts)
    .map(([unit, length], index) => Math.floor((index ? seconds % UNITS[first + index - 1][1] : seconds) / length) + unit)
    .join(" ");
}

function describe(at, { show, until }) {
  const seconds = ((until ? new Date(until) : Date.now()) - at) / 1000;
  if (show === "duration") return until && seconds < 10 ? `${Math.max(0, seconds).toFixed(1)}s` : duration(Math.max(0, seconds), 2);
  if (show === "clock") return at.toDateString() === new Date().toDateString() ? TIME.format(at) : `${DAY.format(at)} ${TIME.format(at)}`;
  if (Math.abs(seconds) < 2) return "now";
  return seconds > 0 ? `${duration(seconds, 1)} ago` : `in ${duration(-seconds, 2)}`;
}

export function showTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    const text = describe(at, time.dataset);
    if (time.textContent !== text) time.textContent = text;
    time.title ||= FULL.format(at);
  }
}
