package dev.turnkeep.spring;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.URLEncoder;
import java.util.regex.Pattern;
import org.jspecify.annotations.Nullable;
import org.springframework.util.Assert;

/** Fills the placeholders of a path, such as {@code /v1/users/{user}}, with encoded values. */
final class PathTemplate {

    private static final Pattern PLACEHOLDER_PATTERN = Pattern.compile("\\{(\\w+)}");

    private PathTemplate() {}

    static String expand(String template, @Nullable Object... values) {
        Assert.isTrue(template.startsWith("/"), "path must start with '/'.");
        long placeholderCount = PLACEHOLDER_PATTERN.matcher(template).results().count();
        Assert.isTrue(
                placeholderCount == values.length,
                () -> "%s has %d placeholders, but %d values.".formatted(template, placeholderCount, values.length));
        int queryIndex = template.indexOf('?');
        var target = new StringBuilder();
        var matcher = PLACEHOLDER_PATTERN.matcher(template);
        for (int index = 0; matcher.find(); index++) {
            boolean isPathSegment = queryIndex < 0 || matcher.start() < queryIndex;
            matcher.appendReplacement(target, encodeValue(matcher.group(1), values[index], isPathSegment));
        }
        return matcher.appendTail(target).toString();
    }

    /** Rejects the values that would match another route, or that encoding would turn into another id. */
    private static String encodeValue(String name, @Nullable Object value, boolean isPathSegment) {
        Assert.notNull(value, () -> name + " must not be null.");
        String text = value.toString();
        Assert.isTrue(UTF_8.newEncoder().canEncode(text), () -> name + " must not contain an unpaired surrogate.");
        Assert.isTrue(
                !isPathSegment || !(text.isEmpty() || text.equals(".") || text.equals("..") || text.contains("/")),
                () -> name + " must be a non-empty string without '/', and must not be '.' or '..'.");
        return URLEncoder.encode(text, UTF_8).replace("+", "%20");
    }
}
