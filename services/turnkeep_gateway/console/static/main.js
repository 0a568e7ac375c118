// Entry point: authentication, the page frame and the connection status.

import { discardDialog, renderDialog } from "./components/dialog.js";
import { renderButton, renderId, renderMutedText } from "./components/elements.js";
import { renderToast } from "./components/toast.js";
import { authEvents, clearApiKey, hasApiKey, sendRequest } from "./lib/api.js";
import { Resource, refreshAllResources } from "./lib/resource.js";
import { getRoute, navigationCount } from "./lib/router.js";
import { defineComponent, mountRoot, scheduleRender, tags } from "./lib/view.js";
import { renderDeletionPage } from "./pages/deletion/page.js";
import { renderOverviewPage } from "./pages/overview/page.js";
import { renderSignInPage } from "./pages/sign-in.js";
import { renderUserPage } from "./pages/user/page.js";
import { renderWebhooksPage } from "./pages/webhooks/page.js";

const { a, b, div, header, img, main, nav, p, span } = tags;

const HEARTBEAT_INTERVAL_MS = 2_000;
const HEARTBEAT_TIMEOUT_MS = 4_000;

const OVERVIEW_PAGE = { name: "overview", title: "Overview", render: renderOverviewPage };
const PAGES = [
  OVERVIEW_PAGE,
  { name: "user", title: "Users", render: renderUserPage },
  { name: "deletion", title: "Deletion", render: renderDeletionPage },
  { name: "webhooks", title: "Webhooks", render: renderWebhooksPage },
];

let signOutReason = "";

function signOut(reason = "") {
  if (!hasApiKey()) return; // Concurrent requests can each emit "unauthorized"; handle only the first.
  signOutReason = reason;
  clearApiKey();
  discardDialog();
  scheduleRender();
}

/** @param {import("./lib/view.js").Child[]} children */
const renderHeader = (...children) =>
  header(
    {},
    span({ class: "brand" }, img({ src: "console/icon.svg", alt: "", width: 22, height: 22 }), "Turnkeep"),
    children,
  );

/** @param {HTMLElement} mainElement */
function focusNewPage(mainElement) {
  scrollTo(0, 0);
  /** @type {HTMLElement} */ (mainElement.querySelector("[data-autofocus]") ?? mainElement).focus({
    preventScroll: true,
  });
}

const Session = defineComponent((_props, signal) => {
  // This request is also the heartbeat, which detects an outage on a page that has no request pending.
  /** @type {Resource<Api.TenantResponse>} */
  const tenant = new Resource(
    signal,
    (requestSignal) => sendRequest("GET", "tenant", { signal: requestSignal, timeoutMs: HEARTBEAT_TIMEOUT_MS }),
    () => HEARTBEAT_INTERVAL_MS,
  );
  let wasOffline = false;

  return () => {
    const isOffline = Boolean(tenant.errorMessage);
    if (wasOffline && !isOffline) refreshAllResources();
    wasOffline = isOffline;

    const route = getRoute();
    const page = PAGES.find(({ name }) => name === route.page) ?? OVERVIEW_PAGE;
    document.title = `${page.title} · Turnkeep`;
    return div(
      { class: isOffline && "offline" },
      renderHeader(
        nav(
          { "aria-label": "Pages" },
          PAGES.map(({ name, title }) => a({ href: `#${name}`, "aria-current": name === page.name && "page" }, title)),
          a({ href: "docs" }, "API"),
        ),
        span(
          { class: "account" },
          renderMutedText("Tenant"),
          span({ id: "tenant" }, tenant.data && renderId(tenant.data.name)),
          renderButton("Sign out", () => signOut()),
        ),
      ),
      isOffline &&
        p(
          { class: "outage-banner", role: "alert" },
          b({}, tenant.errorMessage),
          " The data shown may be out of date. Reconnecting…",
        ),
      main({ key: navigationCount, tabindex: -1, onmount: focusNewPage }, page.render(route.query)),
      renderDialog(),
      renderToast(),
    );
  };
});

authEvents.addEventListener("unauthorized", (event) => signOut(/** @type {ErrorEvent} */ (event).message));
mountRoot(document.body, () => {
  if (hasApiKey()) return Session({});
  document.title = "Sign in · Turnkeep";
  return [renderHeader(), main({ onmount: focusNewPage }, renderSignInPage(signOutReason))];
});
