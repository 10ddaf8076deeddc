// Numbers and names as text.

const NONE = "–";
const SIGMOID_ERROR = 2e-7;
const whole = new Intl.NumberFormat("en-US");
const fractional = new Intl.NumberFormat("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const small = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

// Records hold null for NaN, and strings for the infinities.
export const numeric = (stored) => Number(stored ?? NaN);

// A value of a metric, changed so that higher is better. Some metrics are best at one value, such as a slope at 1.
export function merit(metric, value) {
  if (Number.isFinite(metric?.best)) return -Math.abs(value - metric.best);
  return metric?.higher ? value : -value;
}

export function score(value) {
  if (Number.isNaN(value)) return NONE;
  return Number.isFinite(value) ? value.toFixed(4) : value > 0 ? "∞" : "-∞";
}

export const span = (interval) => interval.map((end) => score(numeric(end))).join(" – ");

// Sample weights make counts fractional.
export const amount = (value) => (Number.isInteger(value) ? whole : value < 1 ? small : fractional).format(value);

export const counted = (count, one, many = `${one}s`) => `${amount(count)} ${count === 1 ? one : many}`;

// Only all reads 100%, and only nothing reads 0%.
export function percent(share) {
  if (Number.isNaN(share)) return NONE;
  if (share > 0 && share < 0.0005) return "<0.1%";
  if (share < 1 - 1e-9 && share > 0.9995) return ">99.9%";
  return `${Number((share * 100).toFixed(1))}%`;
}

export function probability(value) {
  if (Number(value.toFixed(2)) === value) return value.toFixed(2);
  const short = Number(value.toPrecision(value > 0.9 ? 14 : 11));
  return value < 1e-4 ? short.toExponential() : String(short);
}

// A tuned threshold can be a score, which a copy must let through. So it is cut short, and never rounded up.
export function shortThreshold(value) {
  if (value > 0.9999 || Number(value.toPrecision(6)) === value) return probability(value);
  const lastDigit = 10 ** (Math.floor(Math.log10(value)) - 5);
  return probability(Math.floor((value * (1 - SIGMOID_ERROR)) / lastDigit) * lastDigit);
}

// In parts of about equal length, none longer than `most`.
export function inParts(items, most) {
  const count = Math.ceil(items.length / most);
  const size = Math.ceil(items.length / count);
  return Array.from({ length: count }, (_, index) => items.slice(index * size, (index + 1) * size));
}

export const byName = new Intl.Collator("en", { numeric: true }).compare;
