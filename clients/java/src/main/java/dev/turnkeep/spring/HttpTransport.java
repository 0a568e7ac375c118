package dev.turnkeep.spring;

import java.net.ConnectException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpConnectTimeoutException;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse;
import java.net.http.HttpResponse.BodyHandlers;
import java.time.Duration;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.regex.Pattern;
import org.jspecify.annotations.Nullable;
import org.springframework.util.Assert;
import tools.jackson.core.JacksonException;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;
import tools.jackson.databind.node.MissingNode;

/** Sends JSON requests, and applies the timeout and the retry rules. */
final class HttpTransport implements AutoCloseable {

    private static final Duration CONNECT_TIMEOUT = Duration.ofSeconds(5);
    private static final long INITIAL_RETRY_DELAY_MS = 200;
    private static final long MAX_RETRY_DELAY_MS = 10_000;
    private static final Pattern URL_PATTERN = Pattern.compile("https?://[^\\s?#@/][^\\s?#@]*");
    private static final Pattern API_KEY_PATTERN = Pattern.compile("[!-~]+");

    private final HttpClient httpClient;
    private final String url;
    private final String authorization;
    private final Duration timeout;
    private final int maxRetries;

    /**
     * A request to send.
     *
     * @param target the encoded path and query
     * @param isIdempotent whether the request may be resent when its outcome is unknown. An erasure may not: if the
     *     first attempt succeeded, the second would also delete data written between the two.
     */
    record Request(
            String method, String target, @Nullable Object body, Map<String, String> headers, boolean isIdempotent) {}

    HttpTransport(String url, String apiKey, Duration timeout, int maxRetries) {
        this.url = validateProperty("turnkeep.url", url, URL_PATTERN, "an http(s) URL without '?', '#' or '@'")
                .replaceFirst("(/v1)?/*$", "");
        this.authorization = "Bearer "
                + validateProperty("turnkeep.api-key", apiKey, API_KEY_PATTERN, "printable ASCII without spaces");
        Assert.isTrue(timeout.isPositive(), () -> "turnkeep.timeout must be positive, but is " + timeout + ".");
        Assert.isTrue(maxRetries >= 0, () -> "turnkeep.max-retries must be at least 0, but is " + maxRetries + ".");
        this.timeout = timeout;
        this.maxRetries = maxRetries;
        // The gateway speaks only HTTP/1.1, so the default would send a useless upgrade request.
        this.httpClient = HttpClient.newBuilder()
                .version(HttpClient.Version.HTTP_1_1)
                .connectTimeout(CONNECT_TIMEOUT)
                .build();
    }

    JsonNode send(Request request) {
        try {
            return sendWithRetries(encodeRequest(request), request.isIdempotent());
        } catch (InterruptedException cause) {
            Thread.currentThread().interrupt();
            throw createUnreachableException(cause);
        }
    }

    @Override
    public void close() {
        httpClient.close();
    }

    private JsonNode sendWithRetries(HttpRequest request, boolean isIdempotent) throws InterruptedException {
        for (int retryCount = 0; ; retryCount++) {
            TurnkeepException error;
            boolean isRetryable;
            long retryAfterMs = 0;
            try {
                HttpResponse<byte[]> response = sendOnce(request);
                int status = response.statusCode();
                if (status / 100 == 2) {
                    return parseSuccessResponse(response);
                }
                error = parseErrorResponse(response);
                isRetryable = status == 429 || (isIdempotent && status >= 502 && status <= 504);
                retryAfterMs = parseRetryAfterMs(response);
            } catch (ExecutionException | TimeoutException failure) {
                Throwable cause = Objects.requireNonNullElse(failure.getCause(), failure);
                error = createUnreachableException(cause);
                isRetryable = isIdempotent
                        || cause instanceof ConnectException
                        || cause instanceof HttpConnectTimeoutException;
            }
            double backoffMs = Math.min(INITIAL_RETRY_DELAY_MS * Math.pow(2, retryCount), MAX_RETRY_DELAY_MS);
            long delayMs =
                    Math.max((long) (backoffMs * ThreadLocalRandom.current().nextDouble(0.5, 1)), retryAfterMs);
            if (!isRetryable || retryCount >= maxRetries || delayMs > MAX_RETRY_DELAY_MS) {
                throw error;
            }
            Thread.sleep(delayMs);
        }
    }

    /** Waits on the future, because {@code HttpRequest.timeout} does not cover the response's body. */
    private HttpResponse<byte[]> sendOnce(HttpRequest request)
            throws ExecutionException, TimeoutException, InterruptedException {
        var response = httpClient.sendAsync(request, BodyHandlers.ofByteArray());
        try {
            return response.get(timeout.toMillis(), TimeUnit.MILLISECONDS);
        } catch (TimeoutException | InterruptedException failure) {
            response.cancel(true);
            throw failure;
        }
    }

    private HttpRequest encodeRequest(Request request) {
        var body = request.body() == null
                ? BodyPublishers.noBody()
                : BodyPublishers.ofByteArray(JsonMapper.shared().writeValueAsBytes(request.body()));
        var builder = HttpRequest.newBuilder(URI.create(url + request.target()))
                .method(request.method(), body)
                .header("Authorization", authorization)
                .header("Content-Type", "application/json");
        request.headers().forEach(builder::header);
        return builder.build();
    }

    private JsonNode parseSuccessResponse(HttpResponse<byte[]> response) {
        JsonNode document = parseJson(response.body());
        if (document.isMissingNode() && response.statusCode() != 204) {
            throw new TurnkeepException(
                    "The response from " + url + " is not JSON.", response.statusCode(), "invalid_answer", null);
        }
        return document;
    }

    /** The body may not be Turnkeep's, but a load balancer's error page. */
    private TurnkeepException parseErrorResponse(HttpResponse<byte[]> response) {
        JsonNode detail = parseJson(response.body()).path("error");
        return new TurnkeepException(
                detail.path("message").stringValueOpt().orElse(url + " returned HTTP " + response.statusCode() + "."),
                response.statusCode(),
                detail.path("code").stringValueOpt().orElse("http_error"),
                detail.path("param").stringValueOpt().orElse(null));
    }

    private TurnkeepException createUnreachableException(Throwable cause) {
        return new TurnkeepException(
                "No complete response from Turnkeep at %s (timeout %d ms): %s"
                        .formatted(url, timeout.toMillis(), cause),
                cause);
    }

    private static JsonNode parseJson(byte[] body) {
        try {
            return JsonMapper.shared().readTree(body);
        } catch (JacksonException _) {
            return MissingNode.getInstance();
        }
    }

    private static long parseRetryAfterMs(HttpResponse<?> response) {
        return response.headers()
                .firstValue("Retry-After")
                .filter(value -> value.matches("\\d{1,9}"))
                .map(value -> Long.parseLong(value) * 1000)
                .orElse(0L);
    }

    /** The error omits {@code value}, which may be a secret. */
    private static String validateProperty(String name, String value, Pattern pattern, String expectedFormat) {
        String problem = value.isBlank() ? "missing" : "not valid: expected " + expectedFormat;
        Assert.isTrue(
                pattern.matcher(value.strip()).matches(),
                () -> name + " is " + problem + ". Set it to the value that `turnkeep up` prints.");
        return value.strip();
    }
}
