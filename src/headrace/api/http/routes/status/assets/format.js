// Formats numbers for display. An unknown value is shown as a dash.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

const orDash = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");

export const count = orDash(whole.format);
export const compact = orDash(short.format);
export const percent = orDash((share) => `${Math.round(100 * share)}%`);
export const ratio = orDash((value) => value.toFixed(2));

export const duration = orDash((seconds) => {
  if (seconds < 0.00995) return `${(1000 * seconds).toFixed(1)} ms`;
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 99.95) return `${seconds.toFixed(1)} s`;
  if (seconds < 100 * 60) return `${Math.round(seconds / 60)} min`;
  if (seconds < 48 * 3600) return `${(seconds / 3600).toFixed(1)} h`;
  return `${Math.round(seconds / 86400)} days`;
});
