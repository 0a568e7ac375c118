// Data that is loaded from the API, and that stays displayed while it is refreshed.

import { ApiError, getErrorMessage, sendRequest } from "./api.js";
import { scheduleRender } from "./view.js";

const RETRY_DELAY_MS = 3_000;

/** @type {Set<{ refresh(): Promise<void> }>} */
const activeResources = new Set();

/** Reload all displayed data. Every change calls this, because one change can affect any panel. */
export async function refreshAllResources() {
  await Promise.all([...activeResources].map((resource) => resource.refresh()));
}

/** @template Data */
export class Resource {
  /** @type {Data | undefined} After a transient error, this is the last successful result. */
  data;
  /** @type {string | undefined} */
  errorMessage;
  #loadData;
  #getPollInterval;
  #ownerSignal;
  #requestController = new AbortController();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timerId;

  /**
   * Start loading. A transient error is retried until the load succeeds.
   * @param {AbortSignal} ownerSignal Stops all requests and polling.
   * @param {(signal: AbortSignal, previousData: Data | undefined) => Promise<Data>} loadData
   * @param {(data: Data) => number | null} [getPollInterval] Returns the milliseconds until the next refresh, or null.
   */
  constructor(ownerSignal, loadData, getPollInterval) {
    this.#ownerSignal = ownerSignal;
    this.#loadData = loadData;
    this.#getPollInterval = getPollInterval;
    activeResources.add(this);
    ownerSignal.addEventListener("abort", () => activeResources.delete(this));
    this.refresh();
  }

  refresh() {
    return this.runLoad(this.#loadData);
  }

  /** Discard the data, then load it. Use this when the request's parameters have changed. */
  reload() {
    this.data = this.errorMessage = undefined;
    return this.refresh();
  }

  /**
   * Cancel any load in progress, so that an older response can never replace a newer one.
   * @protected
   * @param {(signal: AbortSignal, previousData: Data | undefined) => Promise<Data>} loadData
   */
  async runLoad(loadData) {
    clearTimeout(this.#timerId);
    this.#requestController.abort();
    this.#requestController = new AbortController();
    const signal = AbortSignal.any([this.#ownerSignal, this.#requestController.signal]);
    try {
      const data = await loadData(signal, this.data);
      if (signal.aborted) return;
      [this.data, this.errorMessage] = [data, undefined];
      const pollIntervalMs = this.#getPollInterval?.(data);
      if (pollIntervalMs) this.#scheduleRefresh(pollIntervalMs);
    } catch (error) {
      if (signal.aborted) return;
      this.errorMessage = getErrorMessage(error);
      if (error instanceof ApiError && error.isTransient) this.#scheduleRefresh(RETRY_DELAY_MS);
      else this.data = undefined;
    }
    scheduleRender();
  }

  /** @param {number} delayMs */
  #scheduleRefresh(delayMs) {
    this.#timerId = setTimeout(() => {
      if (this.#ownerSignal.aborted) return;
      if (document.hidden) this.#scheduleRefresh(delayMs);
      else this.refresh();
    }, delayMs);
  }
}

/**
 * @template Item
 * @typedef {Api.Page<Item> & { pageCount: number }} Pages
 */

/**
 * The first pages of a list, concatenated. A refresh loads as many pages as are displayed.
 * @template Item
 * @extends {Resource<Pages<Item>>}
 */
export class PagedResource extends Resource {
  #appendPage;

  /**
   * @param {AbortSignal} ownerSignal
   * @param {() => { path: string, query: import("./api.js").Query }} buildRequest
   * @param {(items: Item[]) => number} [getPollInterval]
   */
  constructor(ownerSignal, buildRequest, getPollInterval) {
    /**
     * @param {AbortSignal} signal
     * @param {Pages<Item>} [pages]
     */
    async function appendPage(signal, pages = { data: [], next: null, pageCount: 0 }) {
      const { path, query } = buildRequest();
      /** @type {Api.Page<Item>} */
      const page = await sendRequest("GET", path, { query: { ...query, cursor: pages.next }, signal });
      return { data: [...pages.data, ...page.data], next: page.next, pageCount: pages.pageCount + 1 };
    }
    super(
      ownerSignal,
      async (signal, previousPages) => {
        let pages = await appendPage(signal);
        while (pages.next && pages.pageCount < (previousPages?.pageCount ?? 1)) pages = await appendPage(signal, pages);
        return pages;
      },
      getPollInterval && ((pages) => getPollInterval(pages.data)),
    );
    this.#appendPage = appendPage;
  }

  loadNextPage() {
    return this.runLoad(this.#appendPage);
  }
}
