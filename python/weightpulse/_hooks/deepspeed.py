"""The attributes that DeepSpeed ZeRO-3 puts on a parameter. Each parameter is checked for them."""

ON_EACH_PARAMETER = ("ds_tensor", "ds_shape", "ds_numel", "ds_process_group")
