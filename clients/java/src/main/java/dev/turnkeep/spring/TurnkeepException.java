package dev.turnkeep.spring;

import java.io.Serial;
import org.jspecify.annotations.Nullable;

/** Turnkeep returned an error, or no complete response. */
public class TurnkeepException extends RuntimeException {

    /** Memory that the prompt held was erased while the model was running. The reply was not stored. */
    public static final String ERASED_SINCE_READ = "erased_since_read";

    /** No complete response was received, so the outcome of a write is unknown. */
    public static final String UNREACHABLE = "unreachable";

    @Serial
    private static final long serialVersionUID = 1;

    private final int status;
    private final String code;
    private final @Nullable String param;

    TurnkeepException(String message, int status, String code, @Nullable String param) {
        super(message);
        this.status = status;
        this.code = code;
        this.param = param;
    }

    TurnkeepException(String message, Throwable cause) {
        super(message, cause);
        this.status = 0;
        this.code = UNREACHABLE;
        this.param = null;
    }

    static TurnkeepException createErasedSinceRead(String message) {
        return new TurnkeepException(message, 409, ERASED_SINCE_READ, null);
    }

    /** Returns the HTTP status, or 0 if no response was received. */
    public int getStatus() {
        return status;
    }

    /** Returns a stable identifier of the cause, such as {@link #ERASED_SINCE_READ}. */
    public String getCode() {
        return code;
    }

    /** Returns the request field that caused the error. */
    public @Nullable String getParam() {
        return param;
    }

    /** Returns whether the request conflicts with stored data. It stored nothing, and a retry would fail too. */
    public boolean isConflict() {
        return status == 409;
    }
}
