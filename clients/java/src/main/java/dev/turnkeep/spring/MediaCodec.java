package dev.turnkeep.spring;

import java.net.URI;
import java.util.Base64;
import java.util.Optional;
import java.util.regex.Pattern;
import org.springframework.ai.content.Media;
import org.springframework.util.MimeType;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.node.JsonNodeFactory;
import tools.jackson.databind.node.ObjectNode;

/** Converts between Spring AI's {@link Media} and the attachment parts of an OpenAI chat message. */
final class MediaCodec {

    private static final Pattern DATA_URL_PREFIX_PATTERN = Pattern.compile("data:([^,]+);base64,");
    private static final MimeType ANY_IMAGE_TYPE = new MimeType("image");

    private MediaCodec() {}

    static ObjectNode encode(Media media) {
        String url = media.getData() instanceof byte[] bytes
                ? "data:" + media.getMimeType() + ";base64,"
                        + Base64.getEncoder().encodeToString(bytes)
                : media.getData().toString();
        ObjectNode part = JsonNodeFactory.instance.objectNode();
        if (media.getMimeType().getType().equals("image")) {
            part.put("type", "image_url").putObject("image_url").put("url", url);
        } else if (url.startsWith("data:")) {
            part.put("type", "file").putObject("file").put("file_data", url).put("filename", media.getName());
        } else { // the format has no part for a link to a file
            part.put("type", "text").put("text", "[Attachment omitted: " + media.getName() + "]");
        }
        return part;
    }

    /** Returns nothing for text, and for an attachment that is malformed or that Spring AI cannot represent. */
    static Optional<Media> decode(JsonNode part) {
        JsonNode payload = part.path(part.path("type").asString(""));
        try {
            return switch (part.path("type").asString("")) {
                case "image_url" ->
                    payload.path("url")
                            .stringValueOpt()
                            .map(url -> parseDataUrl(url)
                                    .map(Media.Builder::build)
                                    .orElseGet(() -> new Media(ANY_IMAGE_TYPE, URI.create(url))));
                case "file" ->
                    payload.path("file_data")
                            .stringValueOpt()
                            .flatMap(MediaCodec::parseDataUrl)
                            .map(builder -> builder.name(payload.path("filename")
                                            .stringValueOpt()
                                            .orElse("file"))
                                    .build());
                default -> Optional.empty();
            };
        } catch (IllegalArgumentException _) { // Turnkeep stores any attachment, and one must not block its chat
            return Optional.empty();
        }
    }

    private static Optional<Media.Builder> parseDataUrl(String url) {
        var prefix = DATA_URL_PREFIX_PATTERN.matcher(url);
        if (!prefix.lookingAt()) {
            return Optional.empty();
        }
        byte[] bytes = Base64.getDecoder().decode(url.substring(prefix.end()));
        return Optional.of(
                Media.builder().mimeType(MimeType.valueOf(prefix.group(1))).data(bytes));
    }
}
