// Hash routing. The URL fragment has the format "#<page>?<query>".

import { encodeQuery } from "./api.js";
import { scheduleRender } from "./view.js";

/** Increases with each navigation, including one to the current URL. A view that is keyed by it is loaded again. */
export let navigationCount = 0;

export function getRoute() {
  const [page = "", ...queryParts] = location.hash.slice(1).split("?");
  return { page, query: new URLSearchParams(queryParts.join("?")) };
}

/**
 * @param {string} page
 * @param {import("./api.js").Query} [query]
 */
export const buildUrl = (page, query = {}) => `#${page}?${encodeQuery(query)}`.replace(/\?$/, "");

/** @param {string} url */
export function navigateTo(url) {
  if (url === location.hash) handleNavigation();
  else location.hash = url;
}

function handleNavigation() {
  navigationCount += 1;
  scheduleRender();
}

addEventListener("hashchange", handleNavigation);
