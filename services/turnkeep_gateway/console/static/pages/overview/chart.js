// Stacked time-series bar chart. The pointer or the arrow keys select a bar, and the legend shows its values.

import { renderMutedText } from "../../components/elements.js";
import { formatCompactNumber, formatDateTime, formatNumber, formatTime } from "../../lib/format.js";
import { defineComponent, tags } from "../../lib/view.js";

/** @typedef {{ label: string, color: string, getValue: (point: Api.ActivityPoint) => number }} Series */
/** @typedef {{ label: string, aggregateValues: (values: number[]) => number }} Aggregation */
/** @typedef {{ title: string, points: Api.ActivityPoint[], series: Series[], aggregation: Aggregation }} ChartProps */

const { b, div, figcaption, figure, line, p, rect, span, svg } = tags;

const VIEWBOX_HEIGHT = 100;
const INDEX_OFFSETS_BY_KEY = new Map(Object.entries({ ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }));

/** @param {number[]} values */
const sumValues = (values) => values.reduce((total, value) => total + value, 0);

/** @type {Aggregation} */
export const SUM_AGGREGATION = { label: "Total", aggregateValues: sumValues };
/** @type {Aggregation} */
export const MAX_AGGREGATION = { label: "Maximum", aggregateValues: (values) => Math.max(...values) };

export const BarChart = defineComponent((/** @type {ChartProps} */ props) => {
  /** @type {string | undefined} A timestamp, unlike an index, identifies the same bar after a poll. */
  let selectedTimestamp;
  let isUsingKeyboard = false;
  const findSelectedIndex = () => props.points.findIndex((point) => point.at === selectedTimestamp);

  /** @param {number} index */
  function selectBar(index) {
    selectedTimestamp = props.points[Math.min(Math.max(index, 0), props.points.length - 1)]?.at;
  }

  function clearSelection() {
    [selectedTimestamp, isUsingKeyboard] = [undefined, false];
  }

  /** @param {KeyboardEvent} event */
  function handleKeyDown(event) {
    const offset = INDEX_OFFSETS_BY_KEY.get(event.key);
    if (!offset) return;
    event.preventDefault();
    isUsingKeyboard = true;
    selectBar((selectedTimestamp ? findSelectedIndex() : props.points.length) + offset);
  }

  /** @param {PointerEvent} event */
  function handlePointerMove(event) {
    const { left, width } = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    selectBar(Math.floor(((event.clientX - left) / width) * props.points.length));
  }

  function renderLegend() {
    const { points, series, aggregation } = props;
    const selectedPoint = points[findSelectedIndex()];
    return figcaption(
      { "aria-live": isUsingKeyboard ? "polite" : "off" },
      renderMutedText(selectedPoint ? formatDateTime(selectedPoint.at) : aggregation.label),
      series.map(({ label, color, getValue }) => {
        const value = selectedPoint ? getValue(selectedPoint) : aggregation.aggregateValues(points.map(getValue));
        return span({ class: "legend-item", "data-color": color }, b({}, formatNumber(value)), ` ${label}`);
      }),
    );
  }

  return () => {
    const { title, points, series } = props;
    const maxTotal = Math.max(...points.map((point) => sumValues(series.map(({ getValue }) => getValue(point)))));
    const axisMax = computeAxisMax(maxTotal);
    const tickPoints = [points[0], points[points.length >> 1]];
    return figure(
      { class: "chart" },
      renderLegend(),
      renderAxis("y-axis", [axisMax, axisMax / 2, 0].map(formatCompactNumber)),
      svg(
        {
          viewBox: `0 0 ${points.length} ${VIEWBOX_HEIGHT}`,
          preserveAspectRatio: "none",
          role: "img",
          "aria-label": `${title}. Use the arrow keys to select a bar.`,
          tabindex: 0,
          onkeydown: handleKeyDown,
          onpointermove: handlePointerMove,
          onpointerleave: clearSelection,
          onblur: clearSelection,
        },
        rect({ class: "selection-marker", x: findSelectedIndex(), width: 1, height: VIEWBOX_HEIGHT }),
        [0, VIEWBOX_HEIGHT / 2, VIEWBOX_HEIGHT].map((y) => line({ x2: points.length, y1: y, y2: y })),
        points.map((point, index) => renderBar(point, index, series, axisMax)),
      ),
      maxTotal === 0 && p({ class: "chart-empty-state" }, "No data in this period"),
      renderAxis("x-axis", [...tickPoints.map((point) => point && formatTime(point.at)), "now"]),
    );
  };
});

/**
 * @param {Api.ActivityPoint} point
 * @param {number} index
 * @param {Series[]} series
 * @param {number} axisMax
 */
function renderBar(point, index, series, axisMax) {
  let y = VIEWBOX_HEIGHT;
  return series.map(({ color, getValue }) => {
    const height = (VIEWBOX_HEIGHT * getValue(point)) / axisMax;
    y -= height;
    return height > 0 && rect({ "data-color": color, x: index + 0.1, width: 0.8, y, height });
  });
}

/**
 * @param {string} className
 * @param {(string | undefined)[]} tickLabels
 */
const renderAxis = (className, tickLabels) =>
  div(
    { class: className, "aria-hidden": "true" },
    tickLabels.map((label) => span({}, label)),
  );

/**
 * Round `maxValue` up to 2, 4, 6, 8 or 10 times a power of ten, so that the middle tick is an integer.
 * @param {number} maxValue
 */
function computeAxisMax(maxValue) {
  const step = 2 * 10 ** Math.floor(Math.log10(Math.max(maxValue, 1)));
  return step * Math.max(Math.ceil(maxValue / step), 1);
}
