/** Spring Boot auto-configuration for Turnkeep. */
@NullMarked
package dev.turnkeep.spring.autoconfigure;

import org.jspecify.annotations.NullMarked;
