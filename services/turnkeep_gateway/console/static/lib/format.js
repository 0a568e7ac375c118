// Formatters for numbers, durations and timestamps.

export const formatNumber = new Intl.NumberFormat("en").format;
export const formatCompactNumber = new Intl.NumberFormat("en", { notation: "compact" }).format;

/**
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${formatNumber(count)} ${count === 1 ? noun : plural}`;

const SECONDS_BY_UNIT = { day: 86_400, hour: 3_600, minute: 60 };

/** @param {number} seconds */
export function formatDuration(seconds) {
  const [unit, unitSeconds] = Object.entries(SECONDS_BY_UNIT).find(([, candidate]) => seconds >= 2 * candidate) ?? [
    "second",
    1,
  ];
  return formatCount(Math.round(seconds / unitSeconds), unit);
}

/**
 * Timestamps use the browser's time zone. The "sv" locale gives ISO 8601 field order: 2025-03-10 09:00.
 * @param {Intl.DateTimeFormatOptions} options
 * @returns {(timestamp: string) => string}
 */
function createTimestampFormatter(options) {
  const formatter = new Intl.DateTimeFormat("sv", options);
  return (timestamp) => formatter.format(new Date(timestamp));
}

export const formatDate = createTimestampFormatter({ dateStyle: "short" });
export const formatTime = createTimestampFormatter({ timeStyle: "short" });
export const formatDateTime = createTimestampFormatter({ dateStyle: "short", timeStyle: "short" });
