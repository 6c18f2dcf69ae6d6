-- The decay of a row of expression_spans at a frame, or at its end if that is sooner.
CREATE OR REPLACE TEMP MACRO _decay_at(span, at_frame) AS
span.first_decay + (span.last_decay - span.first_decay)
    * least((at_frame - span.first_frame) / greatest(span.last_frame - span.first_frame, 1), 1);
