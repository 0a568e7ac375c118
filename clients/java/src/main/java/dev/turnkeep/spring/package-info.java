/** A Spring AI advisor and {@code ChatMemory} that use Turnkeep, and the HTTP client behind them. */
@NullMarked
package dev.turnkeep.spring;

import org.jspecify.annotations.NullMarked;
